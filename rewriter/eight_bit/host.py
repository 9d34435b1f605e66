"""Lets a device hold only the 8-bit copies. The weights then really are on the host, where all tools can use them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from rewriter.eight_bit.weights import Slot

_MATMULS = (F.linear, torch.addmm, torch.mm, torch.matmul, torch.Tensor.matmul)


class FetchingWeights(TorchFunctionMode):
    """The model's own code still runs: a linear brings its weight to the device, and the rewrite looks through that."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MATMULS and len(args) > (at := 2 if func is torch.addmm else 1):
            args = (*args[:at], args[at].to(args[0].device) if args[at].is_cpu else args[at], *args[at + 1 :])
        return func(*args, **(kwargs or {}))


class Hosted:
    def __init__(self) -> None:
        self._homes: dict[str, tuple[Slot, torch.device]] = {}

    def add(self, slot: Slot) -> None:
        if (weight := slot.weight) is not None and not weight.is_cpu:
            self._homes[slot.name] = slot, weight.device
            weight.data = weight.data.cpu()

    def bytes(self) -> dict[str, int]:
        weights = {name: slot.weight for name, (slot, _) in self._homes.items()}
        return {name: weight.nbytes for name, weight in weights.items() if weight is not None and weight.is_cpu}

    def bring_back(self) -> None:
        while self._homes:
            slot, device = self._homes.popitem()[1]
            if (weight := slot.weight) is not None and weight.is_cpu:
                weight.data = weight.data.to(device)
