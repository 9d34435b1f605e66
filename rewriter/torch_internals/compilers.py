"""Inductor, torch.compile's other backends and the ONNX exporter."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch.fx import GraphModule

from rewriter.torch_internals.built import Built


def named_backend(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def inductor(graph: GraphModule, example_inputs: Sequence[Any], keep_roundings: bool) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    settings = {
        "freezing": False,  # weights stay inputs, so that LoRA and offload are seen
        "fallback_random": True,  # the same random numbers as eager
        "emulate_precision_casts": keep_roundings,
    }
    built = Built(graph)

    def noting(inner: GraphModule, *args: Any, **kwargs: Any) -> Any:
        built.note(inner, made := compile_fx_inner(inner, *args, **kwargs))
        return made

    with torch._functorch.config.patch(enable_autograd_cache=False):  # a hit there would pass `noting` by
        built.run = compile_fx(graph, example_inputs, inner_compile=noting, config_patches=settings)
    return built


@contextmanager
def without_kept_workspaces() -> Iterator[None]:
    """Around a CUDA graph's capture. cuBLAS would keep using a workspace that the graph's pool hands out again."""
    from torch._inductor.cudagraph_trees import clear_cublas_manager, disable_conv_cache_emptying

    with clear_cublas_manager(), disable_conv_cache_emptying():
        yield


def inductor_settings() -> dict[str, str]:
    """Which compiler is used changes nothing that is computed."""
    settings = torch._inductor.config.save_config_portable()
    return {name: repr(setting) for name, setting in settings.items() if name != "cpp.cxx"}


@contextmanager
def quiet_onnx_exporter() -> Iterator[None]:
    """Drops what torch.onnx says on every call: that torchvision is missing, and that its own code is deprecated."""

    def is_news(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in record.getMessage()

    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        logger.removeFilter(is_news)
