"""Which submodules are compiled. The code between them stays Python, where a change costs no compile."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Part(NamedTuple):
    path: str
    module: nn.Module
    role: str  # BLOCK, OTHER or CALLER


BLOCK = "block"  # always compiled
OTHER = "other"  # compiled once a call shows something to rewrite
CALLER = "caller"  # calls blocks, and stays Python


def split(model: nn.Module) -> list[Part]:
    blocks = _declared_blocks(model) or _like_siblings(model)
    parts: dict[int, Part] = {}
    for part in _walk("", model, blocks or {id(model)}):
        parts.setdefault(id(part.module), part)  # a module may be registered under two names
    return list(parts.values())


def _declared_blocks(model: nn.Module) -> set[int]:
    """diffusers' models list their own repeated blocks."""
    names = getattr(model, "_repeated_blocks", None) or ()
    return {id(module) for module in model.modules() if type(module).__name__ in names}


def _like_siblings(model: nn.Module) -> set[int]:
    """A list of bare layers, such as linears, holds no blocks: the maths is in the code around them."""
    blocks = set()
    for container in model.modules():
        if isinstance(container, _CONTAINERS):
            composite = [child for child in container.children() if any(True for _ in child.children())]
            kinds = Counter(map(type, composite))
            blocks |= {id(child) for child in composite if kinds[type(child)] > 1}
    return blocks


def _walk(path: str, module: nn.Module, blocks: set[int]) -> Iterator[Part]:
    is_callable = type(module).forward is not nn.Module.forward or "forward" in vars(module)
    if is_callable:
        holds_blocks = any(id(inner) in blocks for inner in module.modules())
        role = BLOCK if id(module) in blocks else CALLER if holds_blocks else OTHER
        yield Part(path, module, role)
        if role != CALLER:
            return
    for name, child in module.named_children():
        yield from _walk(f"{path}.{name}".lstrip("."), child, blocks)
