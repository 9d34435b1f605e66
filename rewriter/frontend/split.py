"""Which submodules are compiled. The code between them stays Python, where a change costs no compile."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from rewriter._torch.modules import written_class
from rewriter.options import AUTO, RegionName

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Part(NamedTuple):
    path: str
    module: nn.Module
    role: str


BLOCK = "block"  # always compiled
OTHER = "other"  # compiled once a call shows something to rewrite
CALLER = "caller"  # calls blocks, and stays Python
LEFT = "left"  # not among the regions that the user has named


def split(model: nn.Module, regions: Sequence[RegionName]) -> list[Part]:
    blocks = {id(module) for name in regions if name != AUTO for module in named_by(name, model)}
    if AUTO in regions:
        blocks |= _declared_blocks(model) or _like_siblings(model) or (set() if blocks else {id(model)})
    parts: dict[int, Part] = {}
    for part in _walk("", model, blocks, OTHER if AUTO in regions else LEFT):
        parts.setdefault(id(part.module), part)  # a module may be registered under two names
    return list(parts.values())


def named_by(name: RegionName, model: nn.Module) -> list[nn.Module]:
    """A class, the name of one, or a path in which `*` stands for any text without a dot."""

    def fits(path: str, module: nn.Module) -> bool:
        if isinstance(name, type):
            return isinstance(module, name)
        steps, wanted = path.split("."), name.split(".")
        is_the_path = len(steps) == len(wanted) and all(map(fnmatchcase, steps, wanted))
        return is_the_path or any(kind.__name__ == name for kind in type(module).__mro__)

    return [x for path, module in model.named_modules() if fits(path, module) for x in _callables(module)]


def _callables(module: nn.Module) -> list[nn.Module]:
    return [module] if _is_callable(module) else [x for child in module.children() for x in _callables(child)]


def _declared_blocks(model: nn.Module) -> set[int]:
    """diffusers' models list their own repeated blocks."""
    names = {name for module in model.modules() for name in getattr(module, "_repeated_blocks", None) or ()}
    return {id(module) for module in model.modules() if _class_of(module).__name__ in names}


def _like_siblings(model: nn.Module) -> set[int]:
    """A list of bare layers, such as linears, holds no blocks: the maths is in the code around them.

    Neither does a list of whole models, such as ControlNets.
    """
    blocks = set()
    for container in model.modules():
        if isinstance(container, _CONTAINERS):
            parts = [child for child in container.children() if not hasattr(type(child), "from_pretrained")]
            composite = [child for child in parts if any(True for _ in child.children())]
            kinds = Counter(map(_class_of, composite))
            blocks |= {id(child) for child in composite if kinds[_class_of(child)] > 1}
    return blocks


def _class_of(module: nn.Module) -> type:
    return written_class(type(module))


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _walk(path: str, module: nn.Module, blocks: set[int], other: str) -> Iterator[Part]:
    if _is_callable(module):
        holds_blocks = any(id(inner) in blocks for inner in module.modules())
        role = BLOCK if id(module) in blocks else CALLER if holds_blocks else other
        yield Part(path, module, role)
        if role != CALLER:
            return
    for name, child in module.named_children():
        yield from _walk(f"{path}.{name}".lstrip("."), child, blocks, other)
