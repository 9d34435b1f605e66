"""A guard against patches that come after a trace.

Dynamo takes classes' methods, and the functions that it puts in a graph, never to change.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from rewriter._torch.modules import CALL_IMPL

CAUSE = "a method or a function has been patched"
Attribute = tuple[Any, str]
_METHODS = (FunctionType, property, staticmethod, classmethod)
_OF_EVERY_MODULE = ("forward", "__call__", CALL_IMPL, "__getattr__", "__getattribute__")
_NEVER_TRACED = ("__init_subclass__", "__setstate__", "__reduce_ex__", "__repr__", "__dir__", "extra_repr")
_IMMUTABLE = 1 << 8  # among a class's flags


def classes_of(guarded: Collection[Any]) -> set[type]:
    """Those that a trace with guards on these objects may have used. Dynamo has none on a class in a closure."""
    found = {x if isinstance(x, type) else type(x) for x in guarded}
    for cell in (cell for x in guarded if type(x) is FunctionType for cell in x.__closure__ or ()):
        with suppress(ValueError):  # it is empty
            found.update([cell.cell_contents] if isinstance(cell.cell_contents, type) else [])
    return found


def unpatched(classes: Iterable[type], graphs: Sequence[GraphModule]) -> Callable[[Any], bool]:
    """A guard for a trace that has used these classes and made these graphs."""
    attributes = {(id(x), name): (x, name) for x, name in (*_methods(classes), *_called_by(graphs))}
    owners, names = [x for x, _ in attributes.values()], [name for _, name in attributes.values()]

    then = list(map(getattr, owners, names, repeat(None)))
    bodies = (x.__func__ if type(x) is MethodType else x.fget if type(x) is property else x for x in then)
    functions = [x for x in bodies if type(x) is FunctionType]  # a notebook's autoreload swaps their code
    owners, names = [*owners, *functions], [*names, *["__code__"] * len(functions)]
    then += [x.__code__ for x in functions]

    def holds(arguments: Any) -> bool:
        try:
            return list(map(getattr, owners, names, repeat(None))) == then
        except Exception:  # what has taken a member's place cannot be compared with it
            return False

    return holds


def _methods(classes: Iterable[type]) -> Iterator[Attribute]:
    for kind in (x for x in classes if not issubclass(x, Tensor | type)):
        if issubclass(kind, nn.Module):
            yield from ((kind, name) for name in _OF_EVERY_MODULE)
        for base in (x for x in kind.__mro__ if x is not nn.Module and not x.__flags__ & _IMMUTABLE):
            own = (name for name, x in list(vars(base).items()) if isinstance(x, _METHODS))
            yield from ((kind, name) for name in own if name not in _NEVER_TRACED)


def _called_by(graphs: Sequence[GraphModule]) -> Iterator[Attribute]:
    parts = (part for graph in graphs for part in graph.modules() if isinstance(part, GraphModule))
    targets = {node.target for part in parts for node in part.graph.nodes if node.op.startswith("call_")}
    seen: set[FunctionType] = set()
    for target in targets:
        name = str(getattr(target, "__name__", target))
        if isinstance(target, str):
            yield Tensor, name
            target = getattr(Tensor, name, None)
        elif getattr(target, "__module__", None) == "_operator":
            yield from ((Tensor, f"__{side}{name.rstrip('_')}__") for side in ("", "r"))
        else:
            yield from ((home, name) for home in (torch, nn.functional) if vars(home).get(name) is target)
        if isinstance(target, FunctionType):
            yield from _read_by(target, seen)


def _read_by(function: FunctionType, seen: set[FunctionType]) -> Iterator[Attribute]:
    """The functions and numbers that it finds in modules. It follows the user's functions, and not torch's."""
    seen.add(function)
    names = set(_names_in(function.__code__))
    homes: list[Any] = [_Globals(function.__globals__)]
    for home in homes:
        for name in names.intersection(vars(home)):
            if isinstance(x := vars(home)[name], ModuleType):
                homes += [x] if x not in homes else []
            elif callable(x) or type(x) in (int, float, bool, str):
                yield home, name
                with suppress(AttributeError):
                    if type(x) is FunctionType and x not in seen and x.__module__.partition(".")[0] != "torch":
                        yield from _read_by(x, seen)


class _Globals:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x))]
