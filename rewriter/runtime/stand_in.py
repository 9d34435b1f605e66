"""Standing in for a module's own `forward`, wherever offload hooks or step caches keep it once they have wrapped it.

A stand-in goes underneath the hooks. They then stay Python, and run as often as they did before.
"""

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from torch import nn

from rewriter._torch.modules import CALL_IMPL, REPLICATE, called_module

SESSION = "_rewriter_session"  # the attribute of an optimized model that holds it
_GETSTATE, _ = COPY_HOOKS = ("__getstate__", REPLICATE)


def _slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Each as a dict and a key: the module's own, accelerate's, and those of diffusers' hooks."""
    found = [(vars(module), "forward"), (vars(module), "_old_forward")]
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        found += [(vars(link), "forward"), (vars(link), "original_forward")]
    return [(holder, key) for holder, key in found if holder.get(key) is not None]


class StandIn:
    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.wrapped: Callable[..., Any] | None = None  # what it took the place of, if not the class's method
        self.installed = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.installed:
            _watch_copies(self.module)

    @property
    def original(self) -> Callable[..., Any]:
        if isinstance(self.wrapped, StandIn):  # `find_matches` on an optimized model
            return self.wrapped.original
        return self.wrapped or getattr(self.module.__class__, self.method).__get__(self.module)

    __wrapped__ = original  # `inspect.signature` then sees the real arguments, as pipelines and `generate` need

    def call_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For code that Dynamo traces. After a break it would look a bound method up by name, and find us again."""
        if isinstance(self.wrapped, StandIn):
            return self.wrapped.call_original(args, kwargs)
        if self.wrapped is not None and getattr(self.wrapped, "__self__", None) is not self.module:
            return self.wrapped(*args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    def _slots(self) -> list[tuple[dict[str, Any], str]]:
        if self.method != "forward":
            return [(vars(self.module), self.method)] if self.method in vars(self.module) else []
        return _slots(self.module)

    def install(self) -> None:
        own = getattr(self.module.__class__, self.method)
        found = [
            (holder, key)
            for holder, key in self._slots()
            if isinstance(holder[key], StandIn) or getattr(holder[key], "__func__", None) is own
        ]
        holder, key = found[-1] if found else (vars(self.module), self.method)
        self.wrapped, self.installed = holder.get(key), True
        _watch_copies(self.module)
        holder[key] = self

    def uninstall(self) -> None:
        self.installed = False  # a wrapper that was added later may still hold and call this object
        for holder, key in self._slots():
            if holder.get(key) is self:
                holder[key] = self.wrapped or self.original
                if self.wrapped is None and holder is vars(self.module) and key == self.method:
                    holder.pop(key, None)
        if not any(isinstance(x, StandIn) for x in list(vars(self.module).values())):
            for name in COPY_HOOKS:
                vars(self.module).pop(name, None)

    def of_a_copy(self, caller: FrameType) -> Callable[..., Any] | None:
        """The method of the module that is being called, if that is a copy of ours which was made by hand."""
        if (called := called_module(caller)) is None or called is self.module:
            return None
        if vars(called).get(_GETSTATE, self) is not vars(self.module).get(_GETSTATE):
            return None
        _leave_behind(vars(called))
        return getattr(called, self.method)


def stand_ins(module: nn.Module) -> list[StandIn]:
    """Those that a call of the module is known to reach."""
    return [holder[key] for holder, key in _slots(module) if isinstance(holder[key], StandIn)]


def _watch_copies(module: nn.Module) -> None:
    """A shallow copy would get the stand-ins among the attributes, and so run with the original's weights."""
    for name, hook in zip(COPY_HOOKS, (_state_of, _replica_of), strict=True):
        vars(module).setdefault(name, partial(hook, module))


def _leave_behind(attributes: dict[str, Any], methods: tuple[str, ...] = ("forward", CALL_IMPL)) -> dict[str, Any]:
    for name in COPY_HOOKS:
        attributes.pop(name, None)
    for name in methods:
        while isinstance(stand_in := attributes.get(name), StandIn):
            attributes[name] = stand_in.wrapped
            if stand_in.wrapped is None:
                del attributes[name]
            if name == "forward":
                attributes.pop(SESSION, None)
    return attributes


def _replica_of(module: nn.Module) -> nn.Module:
    _leave_behind(vars(replica := getattr(type(module), REPLICATE)(module)))
    return replica


def _state_of(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    return _State(state) if isinstance(state, dict) else state


class _State(dict[str, Any]):
    """`copy.copy` takes the items, which lack the stand-ins. A deep copy or a pickle gets a dict that has them."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(_leave_behind(dict(state)))
        self._whole = _leave_behind(dict(state), (CALL_IMPL,))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self._whole.items())
