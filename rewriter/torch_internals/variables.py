"""Tells Dynamo, for one trace, which values to leave open: numbers, keys into tables, and lists that only grow."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, GetItemSource, LocalSource
from torch._dynamo.variables import ConstantVariable, GetAttrVariable, UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.symbol import SymT, symbol_is_type

from rewriter.torch_internals.frames import Picked, name_of

_ON_VALUES = ("CONSTANT_MATCH", "EQUALS_MATCH", "SEQUENCE_LENGTH")
_GIVEN = ("L['args']", "L['kwargs']")


def is_given(source: Any) -> bool:
    """Whether it starts at the region's module or arguments."""
    return name_of(source).startswith(_GIVEN)


def is_the_regions_own(source: Any) -> bool:
    return name_of(source).startswith("L['args'][0].")


def fixed_sources(trace: Any) -> list[Any]:
    """Those whose value or length the guards hold fixed."""
    return [guard.originating_source for guard in trace.guards if guard.create_fn_name() in _ON_VALUES]


def guarded_sources(trace: Any) -> list[Any]:
    return list({guard.originating_source: None for guard in trace.guards if guard.name})


def items_read(trace: Any) -> dict[Any, set[Any]]:
    """The keys at which it has read containers among its arguments, by the container's source."""
    found: dict[Any, set[Any]] = {}
    for source in (guard.originating_source for guard in trace.guards if guard.name.startswith(_GIVEN)):
        while base := getattr(source, "base", None):
            if type(key := getattr(source, "index", None)) in (int, str) and type(base) is not LocalSource:
                found.setdefault(base, set()).add(key)
            source = base
    return found


def keep_open(trace: Any, source: Any, x: int | float | str) -> None:
    builder = VariableBuilder(trace.root_tx, source)
    if isinstance(x, str):
        install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
        variable: VariableTracker = _Unseen(x, source)
    elif isinstance(x, int):
        variable = builder.wrap_symint(x, DimDynamic.DYNAMIC)
    else:
        with torch._dynamo.config.patch(assume_static_by_default=False):
            variable = builder.wrap_symfloat(x)
    _remember(trace, source, variable)


def keep_fixed(trace: Any, source: Any, x: float) -> None:
    """In a trace that leaves floats open, where Dynamo would open this one too."""
    install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
    _remember(trace, source, ConstantVariable.create(x))


def only_append(trace: Any, source: Any) -> None:
    """Dynamo would guard on the list's length. Now anything but `append` ends the trace with a graph break."""
    install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
    _remember(trace, source, _Log([], source))


def only_pick(trace: Any, source: Any, container: Any, key: Any, picked: Picked) -> None:
    """Dynamo would guard on the value of `key`, a source that is kept open. Reading at any other ends the trace."""
    install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
    expression = f"{name_of(source)}[{name_of(key)}]"
    item = picked[expression], GetItemSource(LocalSource("picked", is_input=True), expression)
    _remember(trace, source, _Table(container, source, trace.variable_tracker_cache[key], item))


def _remember(trace: Any, source: Any, variable: VariableTracker) -> None:
    variable.source = source
    trace.variable_tracker_cache[source] = variable


class _Unseen(VariableTracker):
    """A string or a container on whose contents the trace may not depend."""

    _nonvar_fields = {"_value", "_item", *VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, value: Any, source: Any) -> None:
        super().__init__(source=source)
        self._value = value

    def python_type(self) -> type:
        return type(self._value)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported("the code looks into a value that was left open")


# The defaults would answer for it, or raise a TypeError that the traced code could catch.
for _method in dir(VariableTracker):
    if re.search(r"_impl$|^(sq|mp|nb|tp)_|python_(hash|equal)|^call_(method|obj_hasattr)$|^var_getattr$", _method):
        setattr(_Unseen, _method, _Unseen._refuse)


class _Table(_Unseen):
    def __init__(self, container: Any, source: Any, key: VariableTracker, item: tuple[Any, Any]) -> None:
        super().__init__(container, source)
        self._key, self._item = key, item

    def mp_subscript_impl(self, tx: Any, key: VariableTracker) -> VariableTracker:
        return VariableTracker.build(tx, *self._item) if key.realize() is self._key else self._refuse()

    def sq_length(self, tx: Any) -> VariableTracker:
        if isinstance(self._value, Mapping):
            self._refuse()
        install_guard(self.source.make_guard(GuardBuilder.SEQUENCE_LENGTH))  # type: ignore[union-attr]
        return ConstantVariable.create(len(self._value))

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> VariableTracker:
        """As an older torch asks."""
        method: Any = {"__getitem__": self.mp_subscript_impl, "__len__": self.sq_length}.get(name, self._refuse)
        return method(tx, *args)


class _Log(_Unseen):
    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        return _Append(source=AttrSource(self.source, name)) if name == "append" else self._refuse()  # type: ignore[arg-type]


class _Append(VariableTracker):
    def call_function(self, tx: Any, args: Sequence[VariableTracker], kwargs: Any) -> VariableTracker:
        if kwargs or not tx.output.is_root_tracer() or not all(map(_is_settled, args)):
            return super().call_function(tx, list(args), kwargs)
        tx.output.root_tx.debug_locals.append((self, list(args)))  # Dynamo makes these calls after the graph
        return ConstantVariable.create(None)


def _is_settled(x: Any) -> bool:
    """A list or an object could still be changed before the call is made."""
    x = x.realize()
    kind = x.python_type()
    if kind is tuple:
        return all(map(_is_settled, x.items))
    return issubclass(kind, torch.Tensor | torch.SymInt | int | float | str | type(None))


def read_context_variables(trace: Any) -> None:
    """Dynamo would break its graph at `ContextVar.get()`, which transformers' hooks call inside each layer."""
    if type(trace.variable_tracker_cache) is dict:
        trace.variable_tracker_cache = _Variables(trace.variable_tracker_cache)


class _Variables(dict[Any, Any]):
    def __setitem__(self, source: Any, variable: Any) -> None:
        if type(variable) is UserDefinedObjectVariable and type(variable.value) is ContextVar:
            variable.__class__ = _ContextVariable
        super().__setitem__(source, variable)


class _ContextVariable(UserDefinedObjectVariable):
    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        return GetAttrVariable(self, name) if name == "get" else super().var_getattr(tx, name)

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> VariableTracker:
        variable: Any = self.value
        if name == "get" and not args and not kwargs and self.source:
            with suppress(LookupError):
                return VariableTracker.build(
                    tx, variable.get(), CallFunctionNoArgsSource(AttrSource(self.source, name))
                )
        return super().call_method(tx, name, args, kwargs)


@contextmanager
def hiding_floats(mode: FakeTensorMode) -> Iterator[None]:
    """In a backend. AOTAutograd would fix each symbolic float that it has not itself turned into a tensor."""
    shapes: Any = mode.shape_env
    values = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else getattr(shapes, "var_to_val", {})
    hidden = {symbol: values.pop(symbol) for symbol in list(values) if symbol_is_type(symbol, SymT.FLOAT)}
    try:
        yield
    finally:
        values.update(hidden)
