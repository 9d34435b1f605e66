"""Inductor, torch.compile's other backends and the ONNX exporter."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch.fx import GraphModule


def named_backend(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def inductor(graph: GraphModule, example_inputs: Sequence[Any], keep_roundings: bool) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    settings = {
        "freezing": False,  # weights stay inputs, so that LoRA and offload are seen
        "fallback_random": True,  # the same random numbers as eager
        "emulate_precision_casts": keep_roundings,
    }
    return compile_fx(graph, example_inputs, config_patches=settings)  # type: ignore[return-value]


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
