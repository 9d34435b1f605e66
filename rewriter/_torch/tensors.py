"""Fake tensors, symbolic sizes and storages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode, tracing
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.symbol import SymT, symbol_is_type

Conditions = tuple[list[int], str]  # which of some inputs' sizes and strides are meant, and an expression in them
_GENERATED = "<eval_with_key>"  # how the file of FX's code is called
as_full_precision = torch._as_tensor_fullprec  # how a graph of Dynamo's returns a float


def fake_mode(values: Sequence[Any]) -> FakeTensorMode:
    return detect_fake_mode(values) or FakeTensorMode()


@contextmanager
def new_fake_mode() -> Iterator[FakeTensorMode]:
    """For fakes of fixed sizes. Only a size that depends on the data becomes a symbol, which no later trace owns."""
    sizes = ShapeEnv()
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=sizes, static_shapes=True)
    with sizes.ignore_fresh_unbacked_symbols(), mode:
        yield mode


@contextmanager
def symbolically(*fakes: Any) -> Iterator[None]:
    """For calls on fakes outside a trace. Without the Python dispatcher, some operators take only concrete sizes."""
    with fake_mode(fakes), enable_python_dispatcher():
        yield


@contextmanager
def retracing(mode: FakeTensorMode) -> Iterator[None]:
    """For more work on a graph's fakes once it has been compiled, when no guard can be added any more."""
    shapes = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with shapes, torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def hiding_floats(mode: FakeTensorMode) -> Iterator[None]:
    """In a backend. AOTAutograd would fix each symbolic float that it has not itself turned into a tensor."""
    shapes: Any = mode.shape_env
    values = _traced_values(shapes)
    hidden = {symbol: values.pop(symbol) for symbol in list(values) if symbol_is_type(symbol, SymT.FLOAT)}
    try:
        yield
    finally:
        values.update(hidden)


def adjust_fake_results(mode: FakeTensorMode, adjust: Callable[[OpOverload, Any, Any], Any]) -> None:
    """In this mode alone, each operator gives `adjust(operator, arguments, result)`."""
    dispatch, is_inner = mode.dispatch, False

    def adjusting(operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        nonlocal is_inner
        if is_inner:  # what comes of a decomposition goes into a cache that all modes share
            return dispatch(operator, types, args, kwargs or {})
        is_inner = True
        try:
            result = dispatch(operator, types, args, kwargs or {})
            return adjust(operator, (args, kwargs), result) if isinstance(operator, OpOverload) else result
        finally:
            is_inner = False

    mode.dispatch = adjusting  # type: ignore[method-assign, assignment]


def outside_dynamo() -> AbstractContextManager[Any]:
    """In a backend, new fakes and new compiles would otherwise join the trace that is under way."""
    return tracing(None)


def is_fake(x: Any) -> bool:
    return isinstance(x, FakeTensor)


def is_ordinary(fake: torch.Tensor) -> bool:
    """Whether a fake stands for a dense tensor of no special class, whose memory a kernel may read."""
    return type(fake) in (FakeTensor, torch.Tensor) and fake.layout == torch.strided


def inner_tensor_paths(x: Any) -> list[str]:
    """The dotted names of the plain tensors inside a wrapper subclass."""
    if not is_traceable_wrapper_subclass(x):
        return []
    names = [name for name in x.__tensor_flatten__()[0] if isinstance(getattr(x, name), torch.Tensor)]
    return [".".join([name, *rest.split()]) for name in names for rest in inner_tensor_paths(getattr(x, name)) or [""]]


def wrapper_like(kind: Any, x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor of a class with a `__torch_dispatch__`. Native code that asks for its memory gets an error."""
    wrapper = torch.Tensor._make_wrapper_subclass(kind, x.shape, x.stride(), dtype=x.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def become(a: torch.Tensor, b: torch.Tensor) -> None:
    """Each takes the other's class and contents. Unlike `swap_tensors`, it keeps attributes and weak references."""
    torch._C._swap_tensor_impl(a, b)
    a.__class__, b.__class__ = type(b), type(a)


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor."""
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _traced_values(shapes: Any) -> Any:
    return shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else getattr(shapes, "var_to_val", {})


def guessed_size(size: torch.SymInt) -> int | None:
    """What a size that depends on the data would be if each number from the data were 1, which no slice cuts short."""
    hints = _traced_values(size.node.shape_env)
    try:
        return int(size.node.expr.xreplace({x: hints.get(x, 1) for x in size.node.expr.free_symbols}))
    except (ArithmeticError, TypeError):
        return None


def size_hint(size: Any) -> Any:
    """What a symbolic number was on the call that was traced. Asking adds no guard."""
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.hint if is_symbolic else size


def size_symbols(size: torch.SymInt) -> list[str]:
    return sorted(map(str, size.node.expr.free_symbols))


class SizeFunction:
    """A size as a function of the values of its `size_symbols`."""

    __name__ = "size"  # for FX

    def __init__(self, size: torch.SymInt) -> None:
        self._expression = size.node.expr

    def __call__(self, *values: int) -> int:
        symbols = sorted(self._expression.free_symbols, key=str)
        return int(self._expression.subs(dict(zip(symbols, values, strict=True))))


def evaluate(size: Any, values: Mapping[str, Any]) -> Any:
    """A symbolic size, or its expression, at these values of its symbols. They may be symbolic themselves."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return sympy_interp(PythonReferenceAnalysis, {x: values[str(x)] for x in expression.free_symbols}, expression)


class Sizes:
    """Nested tuples of symbolic sizes, as a function of a graph's inputs."""

    def __init__(self, inputs: Sequence[Any], sizes: Any) -> None:
        self._positions = {formula(x): i for i, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
        self._sizes = pytree.tree_map_only(torch.SymInt, lambda size: size.node.expr, sizes)
        self._latest: tuple[object, Any] = None, None

    def __call__(self, inputs: Sequence[Any]) -> Any:
        values = {name: inputs[position] for name, position in self._positions.items()}
        are_known = all(type(x) is int for x in values.values())
        if are_known and (latest := self._latest)[0] == values:
            return latest[1]
        sizes = pytree.tree_map(lambda x: x if isinstance(x, int) else evaluate(x, values), self._sizes)
        self._latest = (values, sizes) if are_known else self._latest
        return sizes


def numbers_of(inputs: Sequence[Any]) -> Iterator[Any]:
    """The sizes and strides of the tensors among them, and the others as they are."""
    for x in inputs:
        is_strided = isinstance(x, torch.Tensor) and x.layout == torch.strided
        yield from (*x.shape, *x.stride()) if is_strided else [x]


def symbols_of(values: Sequence[Any]) -> set[str]:
    """Without those that are read from a tensor's values, on which nothing can guard."""
    sizes = (x for x in numbers_of(values) if isinstance(x, torch.SymInt))
    return {name for x in sizes for name in size_symbols(x) if not name.startswith("u")}


def formula(size: Any) -> str:
    """A symbolic size in its symbols, or else its digits."""
    return str(size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat) else size)


def specialized_symbols(inputs: Sequence[Any]) -> dict[str, str]:
    """The symbols for whose other values a trace may be wrong, each with the place that has decided on them.

    PyTorch's own guards are mostly about strides, or are demands that another size would fail with an error.
    """
    sizes, found = [x for x in numbers_of(inputs) if isinstance(x, torch.SymInt)], dict[str, str]()
    for guard in sizes[0].node.shape_env.guards if sizes else ():
        frame, condition = guard.sloc.framework_loc, sizes[0].node.shape_env.simplify(guard.expr)
        file = Path(getattr(frame, "filename", torch.__file__))
        is_the_users = not (file.is_relative_to(Path(torch.__file__).parent) or file.name.startswith(_GENERATED))
        is_the_users &= not file.is_relative_to(Path(__file__).parents[1])
        is_the_users &= (file.name, getattr(frame, "name", "")) != ("<string>", "_")  # an exported module's checks
        is_a_branch = (file.parent.name, getattr(frame, "name", "")) == ("variables", "evaluate_expr")  # under Dynamo
        if is_the_users or is_a_branch or _fixes_a_constant(condition):
            found |= dict.fromkeys(map(str, condition.free_symbols), f"{file.name}:{getattr(frame, 'lineno', 0)}")
    return found


def _fixes_a_constant(condition: Any) -> bool:
    """Whether something that follows from sizes has been taken for a constant, such as a scale or a count of parts."""
    if not condition.is_Equality or not any(side.is_number and side != 0 for side in condition.args):
        return False
    return not all(condition.subs(dict.fromkeys(condition.free_symbols, size)) for size in (24, 53, 1000))


def conditions_on(inputs: Sequence[Any]) -> Conditions:
    """The guards so far on the sizes of some fakes, for `meets`."""
    if not (sizes := [x for x in numbers_of(inputs) if isinstance(x, torch.SymInt)]):
        return [], "True"
    shapes = sizes[0].node.shape_env
    symbols = {symbol for size in sizes for symbol in size.node.expr.free_symbols}
    guards = [guard for guard in shapes.guards if shapes.replace(guard.expr).free_symbols <= symbols]
    places = [position for position, x in enumerate(numbers_of(inputs)) if isinstance(x, torch.SymInt)]
    return places, shapes.produce_guards_expression(sizes, guards=guards) or "True"


def meets(inputs: Sequence[Any], conditions: Conditions) -> bool:
    """If they do, their own trace gets the conditions as guards."""
    (places, expression), numbers = conditions, list(numbers_of(inputs))
    sizes, evaluate = [numbers[place] for place in places], ShapeEnv().evaluate_guards_expression
    return bool(evaluate(expression, list(map(size_hint, sizes))) and evaluate(expression, sizes))
