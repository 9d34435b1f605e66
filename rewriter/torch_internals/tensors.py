"""Fake tensors, symbolic sizes and storages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode, tracing
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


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
def symbolically(fake: torch.Tensor) -> Iterator[None]:
    """For calls on fakes outside a trace. Without the Python dispatcher, some operators take only concrete sizes."""
    with fake_mode([fake]), enable_python_dispatcher():
        yield


@contextmanager
def retracing(mode: FakeTensorMode) -> Iterator[None]:
    """For more work on a graph's fakes once it has been compiled, when no guard can be added any more."""
    shapes = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with shapes, torch.inference_mode(False), torch.no_grad():
        yield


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


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor."""
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def size_hint(size: Any) -> Any:
    """What a symbolic number was on the call that was traced. Asking adds no guard."""
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.hint if is_symbolic else size


def size_symbols(size: torch.SymInt) -> list[str]:
    return sorted(map(str, size.node.expr.free_symbols))


def size_function(size: torch.SymInt) -> Callable[..., int]:
    """`size` as a function of the values of its `size_symbols`."""
    expr = size.node.expr
    symbols = sorted(expr.free_symbols, key=str)

    def evaluate(*values: int) -> int:
        return int(expr.subs(dict(zip(symbols, values, strict=True))))

    return evaluate
