"""Lets a device hold only the 8-bit copies. The weights then really are on the host, where all tools can use them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rewriter.lossy.weights import Slot

_MATMULS = (F.linear, torch.addmm, torch.mm, torch.matmul, torch.Tensor.matmul)


class FetchingWeights(TorchFunctionMode):
    """The model's own code still runs: a linear brings its weight to the device, and the rewrite looks through that."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MATMULS and len(args) > (at := 2 if func is torch.addmm else 1):
            args = (*args[:at], args[at].to(args[0].device) if args[at].is_cpu else args[at], *args[at + 1 :])
        return func(*args, **(kwargs or {}))


class Hosted:
    def __init__(self) -> None:
        self.homes: dict[Tensor, torch.device] = {}

    def add(self, slot: Slot, home: torch.device) -> None:
        if (weight := slot.weight) is not None and home.type != "cpu" and not (weight.is_cpu and weight in self.homes):
            self.homes[weight], weight.data = home, weight.data.cpu()

    def bytes(self, model: nn.Module) -> dict[str, int]:
        named = model.named_parameters() if self.homes else ()
        return {name: weight.nbytes for name, weight in named if weight in self.homes and weight.is_cpu}

    def bring_back(self, model: nn.Module) -> None:
        """If the rest of the model has been moved meanwhile, they follow it."""
        devices = [x.device for x in model.parameters() if x not in self.homes]
        while self.homes:
            weight, home = self.homes.popitem()
            if weight.is_cpu:
                weight.data = weight.data.to(home if home in devices or not devices else devices[0])
