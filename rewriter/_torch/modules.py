"""The calls and hooks of `nn.Module`."""

from types import FrameType
from typing import Any

import torch
import torch._dynamo

_MODULES_GLOBALS = vars(torch.nn.modules.module)
CALL_IMPL = "_call_impl"  # the method that runs a module's hooks and its `forward`
REPLICATE = "_replicate_for_data_parallel"


def hook_counts(module: torch.nn.Module) -> tuple[int, int]:
    """How many hooks run before the module's `forward`, and how many after."""
    return len(module._forward_pre_hooks), len(module._forward_hooks)


def written_class(kind: type) -> type:
    """The class that a module had before a parametrization gave it one of its own."""
    is_generated = kind.__module__ == torch.nn.utils.parametrize.__name__ and kind.__name__.startswith("Parametrized")
    return kind.__bases__[0] if is_generated else kind


def has_global_hooks() -> bool:
    return bool(_MODULES_GLOBALS["_global_forward_pre_hooks"] or _MODULES_GLOBALS["_global_forward_hooks"])


def called_module(frame: FrameType) -> Any:
    """The module that a frame of `nn.Module.__call__` is for. None for any other frame."""
    return frame.f_locals.get("self") if frame.f_globals is _MODULES_GLOBALS else None


def module_call(frame: Any) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]] | None:
    """The module, arguments and keywords, if this Python frame is that of a module's call."""
    if frame.f_code is not torch.nn.Module._call_impl.__code__:
        return None
    return frame.f_locals["self"], frame.f_locals["args"], frame.f_locals["kwargs"]


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile(module)`."""
    return unwrapped(module._orig_mod) if isinstance(module, torch._dynamo.OptimizedModule) else module


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Undoes, in place, `torch.compile` of a module, of its `forward` and of its parts, and `Module.compile`."""
    module = unwrapped(module)
    state = vars(module)
    state.pop("_compiled_call_impl", None)
    if hasattr(state.get("forward"), "_torchdynamo_orig_callable"):
        state["forward"] = state["forward"]._torchdynamo_orig_callable
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = uncompiled(child)
    return module


def is_compiled(module: torch.nn.Module) -> bool:
    """By `module.compile()`."""
    return module._compiled_call_impl is not None
