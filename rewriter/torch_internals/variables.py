"""Tells Dynamo, for one trace, which numbers to keep symbolic and which lists only to append to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.symbol import SymT, symbol_is_type

_ON_VALUES = ("CONSTANT_MATCH", "EQUALS_MATCH", "SEQUENCE_LENGTH")


def fixed_sources(trace: Any) -> list[Any]:
    """Those whose value or length the guards hold fixed."""
    return [guard.originating_source for guard in trace.guards if guard.create_fn_name() in _ON_VALUES]


def keep_symbolic(trace: Any, source: Any, number: int | float) -> None:
    builder = VariableBuilder(trace.root_tx, source)
    if isinstance(number, int):
        variable = builder.wrap_symint(number, DimDynamic.DYNAMIC)
    else:
        with torch._dynamo.config.patch(specialize_float=False, assume_static_by_default=False):
            variable = builder.wrap_symfloat(number)
    _remember(trace, source, variable)


def only_append(trace: Any, source: Any) -> None:
    """Dynamo would guard on the list's length. Now anything but `append` ends the trace with a graph break."""
    install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
    _remember(trace, source, _Log(source=source))


def has_looked_into(trace: Any, container: object) -> bool:
    return container in trace.side_effects


def _remember(trace: Any, source: Any, variable: VariableTracker) -> None:
    variable.source = source
    trace.variable_tracker_cache[source] = variable


class _Log(VariableTracker):
    def python_type(self) -> type:
        return list

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        return _Append(source=AttrSource(self.source, name)) if name == "append" else super().var_getattr(tx, name)  # type: ignore[arg-type]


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


@contextmanager
def hiding_floats(mode: FakeTensorMode) -> Iterator[None]:
    """In a backend. AOTAutograd would fix each symbolic float that it has not itself turned into a tensor."""
    shapes: Any = mode.shape_env
    values = (getattr(shapes, "backed_var_to_val", None) or getattr(shapes, "var_to_val", {})) if shapes else {}
    hidden = {symbol: values.pop(symbol) for symbol in list(values) if symbol_is_type(symbol, SymT.FLOAT)}
    try:
        yield
    finally:
        values.update(hidden)
