"""The calls and hooks of `nn.Module`."""

from typing import Any

import torch
import torch._dynamo


def hook_counts(module: torch.nn.Module) -> tuple[int, int]:
    return len(module._forward_pre_hooks), len(module._forward_hooks)


def calling_frame(frame: Any) -> Any:
    """The frame of the module's call that a hook with this frame runs in."""
    while frame.f_back and frame.f_code is not torch.nn.Module._call_impl.__code__:
        frame = frame.f_back
    return frame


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
