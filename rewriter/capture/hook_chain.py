"""Standing in for a module's own `forward`, wherever offload hooks or step caches keep it once they have wrapped it.

A stand-in goes underneath the hooks. They then stay Python, and run as often as they did before.
"""

from collections.abc import Callable
from typing import Any

from torch import nn


def _slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Each as a dict and a key: the module's own, accelerate's, and those of diffusers' hooks."""
    found = [(vars(module), "forward"), (vars(module), "_old_forward")]
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        found += [(vars(link), "forward"), (vars(link), "original_forward")]
    return [(holder, key) for holder, key in found if holder.get(key) is not None]


class StandIn:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.wrapped: Callable[..., Any] | None = None  # what it took the place of, if not the class's `forward`
        self.installed = False

    @property
    def original(self) -> Callable[..., Any]:
        if isinstance(self.wrapped, StandIn):  # `find_matches` on an optimized model
            return self.wrapped.original
        return self.wrapped or self.module.__class__.forward.__get__(self.module)

    __wrapped__ = original  # `inspect.signature` then sees the real arguments, as pipelines and `generate` need

    def install(self) -> None:
        own = self.module.__class__.forward
        found = [
            (holder, key)
            for holder, key in _slots(self.module)
            if isinstance(holder[key], StandIn) or getattr(holder[key], "__func__", None) is own
        ]
        holder, key = found[-1] if found else (vars(self.module), "forward")
        self.wrapped, self.installed = holder.get(key), True
        holder[key] = self

    def uninstall(self) -> None:
        self.installed = False  # a wrapper that was added later may still hold and call this object
        for holder, key in _slots(self.module):
            if holder[key] is self:
                holder[key] = self.wrapped or self.original
                if self.wrapped is None and holder is vars(self.module) and key == "forward":
                    del holder[key]


def stand_ins(module: nn.Module) -> list[StandIn]:
    """Those that a call of the module is known to reach."""
    return [holder[key] for holder, key in _slots(module) if isinstance(holder[key], StandIn)]
