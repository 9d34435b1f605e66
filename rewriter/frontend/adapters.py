"""The names under which a module holds weights. A trace holds for those names alone, though its graph holds for any."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from rewriter._torch import pytree


class Naming(NamedTuple):
    """It is another once an adapter has been added, deleted or chosen."""

    digest: int
    adapters: int  # the most that one layer holds


def naming_of(module: nn.Module) -> Naming:
    names: list[Any] = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    most = 0
    for part in module.modules():
        fields = [x for name, x in vars(part).items() if name not in ("_parameters", "_buffers", "_modules")]
        tables: list[Any] = list(filter(_holds_by_name, (*part.children(), *fields)))
        if tables:
            most = max(most, *map(len, tables))
            names += [name for table in tables for name in table]
            # The choice among them
            names += [y for x in fields for y in (x if type(x) in (list, tuple) else [x]) if type(y) is str]
    return Naming(hash(tuple(names)), most)


def _holds_by_name(x: Any) -> bool:
    if isinstance(x, nn.ModuleDict | nn.ParameterDict):
        return True
    is_by_name = type(x) is dict and all(type(key) is str for key in x)
    return is_by_name and any(isinstance(leaf, Tensor | nn.Module) for leaf in pytree.tree_leaves(x))
