"""The variants of one model that the benchmarks compare. `rewriter.measure.timing` times them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import rewriter

BASELINES = ("eager", "compile", "freezing")


def twin(model: nn.Module) -> nn.Module:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def variant(name: str, model: nn.Module, **options: Any) -> Callable[..., Any]:
    if name == "eager":
        return model
    if name == "rewriter":
        return rewriter.optimize(twin(model), strict=True, **options)
    if name == "compile":
        return torch.compile(twin(model))
    compiled = torch.compile(twin(model), options={"freezing": True})

    def frozen(*args: Any, **kwargs: Any) -> Any:
        # Dynamo must see the setting too, or it makes the weights inputs and nothing is left to freeze.
        with torch._inductor.config.patch(freezing=True):
            return compiled(*args, **kwargs)

    return frozen
