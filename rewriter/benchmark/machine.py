"""The benchmark for a new machine: Qwen-Image's blocks, with nothing to download."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch

from rewriter.benchmark.cases import built, qwen_image
from rewriter.benchmark.comparison import compare, compiler_of, eager
from rewriter.errors import RewriteError, unknown
from rewriter.options import AUTO, Options
from rewriter.plan.precision import INT8
from rewriter.platforms.platform import Platform
from rewriter.platforms.registry import platforms

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def benchmark(
    sizes: dict[str, Any], dtype: str, rounds: int, progress: Callable[[str], None], **options: Any
) -> dict[str, Any]:
    if dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    if not find_spec("diffusers"):
        raise RewriteError("the benchmark builds diffusers' Qwen-Image class; pip install diffusers")
    lossless = Options(**{name: x for name, x in options.items() if name not in ("precision", "max_error")})
    platform, device = _device(lossless)
    if not lossless.backend_replays:
        options.setdefault("precision", INT8)
    Options(**options)  # a mistake is refused before the model is built
    progress("Building the model")
    case = built(partial(qwen_image, **sizes), device, DTYPES[dtype])
    figures = compare(case, {"eager": eager, "compile": compiler_of(platform)}, rounds, progress, **options)
    versions = {**figures["versions"], "diffusers": version("diffusers")}
    return {**figures, "model": "qwen_image", **sizes, "versions": versions}


def _device(options: Options) -> tuple[Platform, torch.device]:
    """By default an accelerator, if there is one."""
    offered = platforms() if options.platform == AUTO else [options.platform_for([])]
    found = [(platform, device) for platform in offered if (device := platform.device())]
    if not found:
        raise RewriteError(f"this machine has no device for {options.platform}; see `rewriter doctor`")
    return min(found, key=lambda pair: pair[1].type == "cpu")
