"""One rank of test_distributed.py: a parallel, optimized Qwen-Image against the same model in one process."""

import json
import sys
import warnings
from unittest import mock

import diffusers
import pytest
import qwen
import torch
import torch.distributed as dist
from helpers import error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rewriter

rank, store, kind, variant = int(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
model = qwen.tiny(variant, heads=4, head_size=32)
inputs = qwen.inputs(
    variant, grid=(8, 8), text=9 if kind == "anything" else 10, valid=None if kind == "anything" else [3, 10]
)
one_device = mock.patch("torch.accelerator.device_count", return_value=1)  # diffusers divides by it
with torch.no_grad(), warnings.catch_warnings(), one_device:
    warnings.simplefilter("ignore", rewriter.RewriteWarning)
    expected = model(**inputs)[0]
    if kind != "tensor":
        config = diffusers.ContextParallelConfig(ulysses_degree=2, ulysses_anything=kind == "anything")
        model.enable_parallelism(config=config)
        with pytest.raises(rewriter.RewriteError, match="splits this model's tokens already"):
            rewriter.optimize(model, parallel=True)
    else:
        # diffusers refuses tensor parallelism on CPUs, so its plan goes to torch directly.
        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        parallelize_module(
            model, init_device_mesh("cpu", (2,)), {name: styles[s]() for name, s in model._tp_plan.items()}
        )
    actual = rewriter.optimize(model, backend="aot_eager")(**inputs)[0]
report = rewriter.report(model).to_dict()
print(json.dumps({"error": error(actual, expected), **report}))
dist.destroy_process_group()
