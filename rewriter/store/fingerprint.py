"""Describes code and values so that two processes can tell whether they have the same."""

import dataclasses
import enum
import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import torch

from rewriter.plan.cache import digest
from rewriter.torch_internals import OpOverload, pytree
from rewriter.torch_internals.guards import is_run_unseen, is_taken_as_constant

_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_TORCH_LITERALS = (torch.dtype, torch.device, torch.layout, torch.memory_format, OpOverload, type(torch.ops.aten.add))
_IN_C = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, GetSetDescriptorType)
_PATCHED_BY_DYNAMO = {(torch.nn.Module, "__init__"), (torch.nn.Module, "__setstate__")}  # at the first trace
_TORCHS_FUNCTIONS = (torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft)
_MOST_CHARACTERS = 100


class Unstorable(Exception):
    """Says why another process could not run this, or could not know whether it may."""


def version_of(module_name: str) -> str | None:
    """With the package's name. None for the user's own code, which has no version to go by."""
    top = module_name.partition(".")[0]
    fields = getattr(sys.modules.get(top), "__dict__", {})
    if top in sys.stdlib_module_names or top in ("rewriter", "passes"):
        return top
    is_installed = any(folder in str(fields.get("__file__")) for folder in ("site-packages", "dist-packages"))
    return f"{top} {fields.get('__version__', '')}".strip() if is_installed or "__version__" in fields else None


def is_literal(x: Any) -> bool:
    return type(x) in _LITERALS or isinstance(x, _TORCH_LITERALS)


class Fingerprints:
    """One of these describes each thing once. Names of the user's modules are left out, since a file has several.

    Dynamo guards on whatever traced code reads. `is_deep` is for other code, such as a rule, and follows that too.
    """

    def __init__(self, is_deep: bool = False) -> None:
        self._is_deep = is_deep
        self._known: dict[int, tuple[Any, str]] = {}

    def __call__(self, x: Any) -> str:
        if is_literal(x):
            return _brief(repr(x))
        if id(x) not in self._known:
            self._known[id(x)] = x, "itself"
            self._known[id(x)] = x, _brief(self._described(x))
        return self._known[id(x)][1]

    @functools.cached_property
    def patches(self) -> str:
        """Dynamo puts calls of torch's functions and of tensors' methods in its graph, with no guard on their code."""
        found = {
            f"{home.__name__}.{name}": x
            for home in _TORCHS_FUNCTIONS
            for name, x in list(vars(home).items())
            if not name.startswith("_") or (home is torch.Tensor and name.endswith("__"))
            if _is_out_of_place(name, x)
        }
        foreign = ", ".join(sorted(name for name, x in found.items() if not _is_torchs(x)))
        described = Fingerprints(is_deep=True)(dict(sorted(found.items())))
        return f"{_brief(foreign) or 'nothing new'} ({digest(described)[:12]})"

    def _described(self, x: Any) -> str:
        if isinstance(x, ModuleType):
            return f"{x.__name__} of {version}" if (version := version_of(x.__name__)) else "a module"
        if isinstance(x, type):
            return f"the class {x.__name__}{_of(x.__module__)} ({digest(*self._of_class(x))[:12]})"
        if isinstance(x, FunctionType):
            home = _of(x.__globals__.get("__name__", ""))
            return f"the function {x.__code__.co_name}{home} ({digest(*self._of_function(x))[:12]})"
        if isinstance(x, CodeType):
            names = x.co_names, x.co_varnames, x.co_freevars, x.co_argcount, x.co_kwonlyargcount, x.co_flags
            steps = x.co_code, getattr(x, "co_exceptiontable", None), x.co_firstlineno
            return digest(steps, names, *map(self, x.co_consts))
        if isinstance(x, _IN_C):
            owner = None if "pybind11" in str(type(getattr(x, "__self__", None))) else getattr(x, "__self__", None)
            return f"{getattr(x, '__module__', None) or ''} {x.__qualname__} {'' if owner is None else self(owner)}"
        if isinstance(x, enum.Enum):
            return f"{x.name} = {self(x.value)} in {self(type(x))}"
        if isinstance(x, set | frozenset):
            return f"{{{', '.join(sorted(map(self, x)))}}}"
        if isinstance(x, list | tuple):
            return f"{type(x).__name__}({', '.join(map(self, x))})"
        if isinstance(x, dict):
            return f"{{{', '.join(f'{self(key)}: {self(item)}' for key, item in x.items())}}}"
        if (parts := _parts_of(x)) is not None:
            return f"{type(x).__name__}({', '.join(map(self, parts))})"
        if not self._is_deep:
            raise Unstorable(f"it depends on one particular {type(x).__name__} object")
        if isinstance(x, torch.Tensor) or hasattr(type(x), "__array__"):
            return digest(x.dtype, x.shape, getattr(x, "is_meta", False) or x.flatten().tolist())
        return f"{self(type(x))} {self(_state_of(x))}"

    def _of_class(self, kind: type) -> Iterator[object]:
        """With its methods: Dynamo takes some of them, such as a library's `forward`, never to change."""
        for base in kind.__mro__:
            yield base.__qualname__, (version := version_of(base.__module__))
            for name, member in sorted(vars(base).items(), key=lambda item: str(item[0])):
                if isinstance(member, staticmethod | classmethod | property | FunctionType):
                    functions = _parts_of(member) or [member]
                    if (base, name) not in _PATCHED_BY_DYNAMO:
                        yield name, [self._of_method(x, is_own=version is None) for x in functions]
                elif self._is_deep and version is None and not name.startswith("_abc") and not name.startswith("__"):
                    yield name, self(member)

    def _of_method(self, x: Any, is_own: bool) -> object:
        if is_own and self._is_deep:
            return self(x)
        return [self(inner.__code__) for inner in _wrapped_by(x)]

    def _of_function(self, function: FunctionType) -> Iterator[object]:
        if is_taken_as_constant(function):
            raise Unstorable(f"the result of {function.__name__} is taken to be a constant")
        yield (version := version_of(function.__globals__.get("__name__", "")))
        yield [self(inner.__code__) for inner in _wrapped_by(function)]
        if version is None and not self._is_deep and is_run_unseen(function):
            yield Fingerprints(is_deep=True)(function)
        if version is None and self._is_deep:
            names = _names_in(function.__code__)
            read = [function.__globals__[name] for name in names if name in function.__globals__]
            read += _enclosed(function)
            own = [vars(x) for x in read if isinstance(x, ModuleType) and version_of(x.__name__) is None]
            read += [fields[name] for fields in own for name in names if name in fields]
            yield [*map(self, read), self(function.__defaults__), self(function.__kwdefaults__)]


def _is_torchs(x: Any) -> bool:
    if isinstance(x, type(functools.cache(len))):
        return _is_torchs(x.__wrapped__)
    if isinstance(x, FunctionType):
        return str(x.__globals__.get("__name__")).partition(".")[0] in ("torch", *sys.stdlib_module_names)
    return isinstance(x, _IN_C) or (
        not isinstance(x, functools.partial | MethodType) and type(x).__module__.startswith("torch")
    )


def _is_out_of_place(name: str, x: Any) -> bool:
    """Another's function, or one of torch's under another name."""
    if isinstance(x, property):
        return isinstance(x.fget, FunctionType) and not _is_torchs(x.fget)
    is_a_function = callable(x) and not isinstance(x, type | ModuleType) and type(x).__module__ != "typing"
    return is_a_function and (not _is_torchs(x) or (isinstance(x, _IN_C) and x.__name__ != name))


def _of(module_name: str) -> str:
    return f" of {version}" if (version := version_of(module_name)) else ""


def _parts_of(x: Any) -> list[Any] | None:
    """What an object is made of, if that is all there is to it."""
    if isinstance(x, MethodType):
        return [x.__func__, x.__self__ if isinstance(x.__self__, type) else type(x.__self__)]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, staticmethod | classmethod):
        return [x.__func__]
    if isinstance(x, property):
        return [x.fget, x.fset]
    if isinstance(x, type(functools.cache(len))):
        return [x.__wrapped__]
    if isinstance(x, logging.Logger) or type(x) is object:
        return []
    if isinstance(x, torch.nn.Module):  # such as one that stands for a function
        return [type(x), vars(x)]
    if hasattr(type(x), "__members__") and hasattr(x, "name"):  # an enumeration from C++
        return [x.name]
    if type(x).__module__ in ("typing", "types") and hasattr(x, "__args__"):
        return list(x.__args__)
    if dataclasses.is_dataclass(x) and x.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return [getattr(x, field.name) for field in dataclasses.fields(x)]
    return None


def _state_of(x: Any) -> dict[str, Any]:
    """Without caches. Other libraries' objects are full of those and of locks, so only their plain data counts."""
    slots = [name for base in type(x).__mro__ for name, y in vars(base).items() if isinstance(y, MemberDescriptorType)]
    fields = {**{name: getattr(x, name, None) for name in slots if name[:2] != "__"}, **getattr(x, "__dict__", {})}
    if version_of(type(x).__module__) not in (None, "rewriter", "passes") and not isinstance(x, SimpleNamespace):
        return {key: y for key, y in fields.items() if key[0] != "_" and _is_data(y)}
    return {key: fields[key] for key in fields if not isinstance(getattr(type(x), key, 0), functools.cached_property)}


def _is_data(x: Any) -> bool:
    return all(is_literal(leaf) or isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(x))


def _wrapped_by(function: Any) -> list[FunctionType]:
    """The function, and those that it decorates."""
    found = [function] if isinstance(function, FunctionType) else []
    for outer in found:
        found += [x for x in _enclosed(outer) if isinstance(x, FunctionType) and x not in found]
    return found


def _enclosed(function: FunctionType) -> list[Any]:
    found = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            found.append(cell.cell_contents)
    return found


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x))]


def _brief(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:40]}... ({digest(text)})"
