"""The dispatcher: its modes, its overrides and its kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode

# Entering a mode by `with` would also set flags that all threads share.
push_dispatch_mode = _push_mode
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_storage = torch._C._has_storage
is_any_autocast_on = torch._C._is_any_autocast_enabled
is_profiling = torch.autograd._profiler_enabled
without_function_overrides = torch._C.DisableTorchFunctionSubclass
# Whether Dynamo's guards and higher-order operators can overlook a mode. An older Dynamo would trace again without it.
MODES_CAN_HIDE = hasattr(torch.utils._python_dispatch, "set_is_in_mode_without_ignore_compile_internals")


def dispatch_modes() -> list[TorchDispatchMode]:
    """Those of this thread, such as a FLOP counter or a tracer, that want to see every operator."""
    return [torch._C._get_dispatch_stack_at(depth) for depth in range(count_dispatch_modes())]


def remove_dispatch_mode(mode: TorchDispatchMode) -> None:
    """If it is on. Any that were entered after it stay."""
    if mode in (modes := dispatch_modes()):
        above = [_pop_mode() for _ in modes[modes.index(mode) :]][:-1]
        for other in reversed(above):
            _push_mode(other)


def is_being_traced() -> bool:
    """By torch.export or TorchScript."""
    return torch.compiler.is_exporting() or torch._C._is_tracing()


def is_transforming() -> bool:
    """Whether forward-mode gradients, or one of torch.func's transforms such as vmap, are under way."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._functorch.peek_interpreter_stack() is not None


def has_function_override(x: Any) -> bool:
    """Whether a tensor's class has a `__torch_function__` that Dynamo traces into, so that it must not run again."""
    is_subclass = isinstance(x, torch.Tensor) and type(x) not in (torch.Tensor, torch.nn.Parameter)
    return is_subclass and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def keeps_its_class(kind: type) -> bool:
    """Whether results on tensors of this class are of it too. Dynamo makes plain tensors of some of those."""
    is_subclass = issubclass(kind, torch.Tensor) and kind is not torch.Tensor
    is_off = getattr(kind, "__torch_function__", None) is torch._C._disabled_torch_function_impl
    has_no_dispatch = getattr(kind, "__torch_dispatch__", None) is torch.Tensor.__torch_dispatch__
    return is_subclass and has_no_dispatch and not is_off and not issubclass(kind, torch.nn.Parameter)


def has_function_mode() -> bool:
    return torch._C._len_torch_function_stack() > 0


def outside_tracing() -> AbstractContextManager[Any]:
    """Operators run on real tensors in here, even in the middle of a trace."""
    return _disable_current_modes()


def on_fakes_alone() -> AbstractContextManager[Any]:
    """In the middle of a trace, calls in here leave nothing in the graph."""
    stack = ExitStack()
    stack.enter_context(disable_proxy_modes_tracing())
    stack.enter_context(torch._C.DisableTorchFunction())
    return stack


def set_tracing_kernel(op: OpOverload, key: torch.DispatchKey, kernel: Callable[..., Any] | None) -> None:
    """A kernel that only tracers use, in every thread. None takes it away again."""
    if kernel is None:
        del op.py_kernels[key]
    else:
        op.py_kernels[key] = kernel
    op._dispatch_cache.clear()


def tracing_kernel(op: OpOverload, key: torch.DispatchKey) -> Callable[..., Any] | None:
    return op.py_kernels.get(key)


def call_at(key: torch.DispatchKey, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Calls the C++ kernel that is registered for this key."""
    return op._op_dk(key, *args, **kwargs)


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def depends_on_values(op: OpOverload) -> bool:
    """Whether fake tensors cannot tell its result's size or number."""
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
