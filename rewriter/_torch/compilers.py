"""Inductor, torch.compile's other backends and the ONNX exporter."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch.compiler._cache import CacheArtifactManager
from torch.fx import GraphModule

from rewriter._torch.backend_code import EXAMPLE_INPUTS, BackendCode
from rewriter._torch.tensors import fake_mode, hiding_floats


def named_backend(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def inductor(graph: GraphModule, example_inputs: Sequence[Any], keep_roundings: bool) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    settings = {
        "freezing": False,  # weights stay inputs, so that LoRA and offload are seen
        "triton.cudagraphs": False,  # a later call would overwrite a block's results
        "fallback_random": True,  # the same random numbers as eager
        "emulate_precision_casts": keep_roundings,
    }
    if any(getattr(node.target, "__name__", "") == "flex_attention" for node in graph.graph.nodes):
        settings["epilogue_fusion"] = False  # the CPU's template fails with one
    built, given = BackendCode(graph), GraphModule(graph, copy.deepcopy(graph.graph))
    for node in given.graph.nodes:
        node.meta.clear()

    def noting(inner: GraphModule, *args: Any, **kwargs: Any) -> Any:
        built.note(inner, made := compile_fx_inner(inner, *args, **kwargs))
        return made

    # A hit in AOTAutograd's cache would pass `noting` by.
    with torch._functorch.config.patch(enable_autograd_cache=False), _own_artifacts():
        built.run = compile_fx(graph, example_inputs, inner_compile=noting, config_patches=settings)
        if bare := built.inductors_for_the_cpu():
            built.run = bare
        else:
            built.rebuilt = _FromInductorsCache(given, keep_roundings, torch.compiler.save_cache_artifacts())
    return built


_own_artifacts = getattr(CacheArtifactManager, "with_fresh_cache", nullcontext)  # torch 2.7 saves the whole process's


@dataclass
class _FromInductorsCache:
    """Once unpickled, it is the code that Inductor finds for the graph among its own cache's artifacts."""

    graph: GraphModule
    keep_roundings: bool
    artifacts: tuple[bytes, Any] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_cache, (self.graph, EXAMPLE_INPUTS, self.keep_roundings, self.artifacts and self.artifacts[0])


def _from_cache(graph: GraphModule, inputs: Sequence[Any], keep_roundings: bool, artifacts: bytes | None) -> Any:
    if artifacts:
        torch.compiler.load_cache_artifacts(artifacts)
    with hiding_floats(fake_mode(inputs)):
        return inductor(graph, inputs, keep_roundings)


@contextmanager
def without_kept_workspaces() -> Iterator[None]:
    """Around a CUDA graph's capture. cuBLAS would keep using a workspace that the graph's pool hands out again."""
    from torch._inductor.cudagraph_trees import clear_cublas_manager, disable_conv_cache_emptying

    with clear_cublas_manager(), disable_conv_cache_emptying():
        yield


def inductor_settings() -> str:
    """Inductor's configuration as text, without the C++ compiler, which changes nothing that is computed."""
    settings = torch._inductor.config.save_config_portable()
    return repr(sorted((name, repr(setting)) for name, setting in settings.items() if name != "cpp.cxx"))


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
