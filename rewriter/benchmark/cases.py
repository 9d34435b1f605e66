"""A model with random weights, and one call of it."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Call = tuple[nn.Module, dict[str, Any]]


class Case(NamedTuple):
    model: nn.Module
    inputs: dict[str, Any]

    def twin(self) -> "Case":
        return Case(twin(self.model), self.inputs)

    def in_fp32(self) -> "Case":
        wide = twin(self.model)
        wide.load_state_dict({name: x.float() for name, x in self.model.state_dict().items()}, assign=True)
        return Case(wide, _in_dtype(self.inputs, torch.float32))

    def run(self) -> Tensor:
        return self.model(**self.inputs)[0]


def twin(model: nn.Module) -> nn.Module:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def qwen_image(blocks: int, tokens: int, heads: int | None = None, text: int | None = None) -> Call:
    """`tokens` is rounded down to a square."""
    from diffusers import QwenImageTransformer2DModel

    side = math.isqrt(tokens)
    model: Any = QwenImageTransformer2DModel(num_layers=blocks, num_attention_heads=heads or 24)
    return model, {
        "hidden_states": torch.randn(1, side * side, 64),
        "encoder_hidden_states": torch.randn(1, text or 77, 3584),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, side, side)]],
    }


def built(make: Callable[[], Call], device: torch.device, dtype: torch.dtype) -> Case:
    """The numbers are drawn on the host, so that every machine has the same."""
    with torch.random.fork_rng(devices=[]), device if device.type == "meta" else torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        model, inputs = make()
    for parameter in model.parameters():  # as `from_pretrained` leaves it, with RoPE's tables in fp32
        parameter.data = parameter.data.to(dtype)
    inputs = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in _in_dtype(inputs, dtype).items()}
    return Case(model.to(device).eval(), {**inputs, "return_dict": False})


def _in_dtype(inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    return {name: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
