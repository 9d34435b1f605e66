"""Where a module's own `forward` is kept once offload hooks or step caches have wrapped it.

A region goes there, underneath the hooks. They then stay Python, and run as often as they did before.
"""

from typing import Any

from torch import nn


def slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Each as a dict and a key: the module's own, accelerate's, and those of diffusers' hooks."""
    found = [(vars(module), "forward"), (vars(module), "_old_forward")]
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        found += [(vars(link), "forward"), (vars(link), "original_forward")]
    return [(holder, key) for holder, key in found if holder.get(key) is not None]
