"""Diffusion transformers at their real widths, with random weights and few blocks, and inputs for them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
from torch import nn

Case = tuple[nn.Module, dict[str, Any]]


class Size(NamedTuple):
    blocks: int
    tokens: int  # of the image or video, about
    text: int | None = None  # by default, what the model's pipeline gives
    heads: int | None = None  # of 128 channels each; by default, the real number


def qwen_image(size: Size) -> Case:
    side = math.isqrt(size.tokens)
    model = diffusers.QwenImageTransformer2DModel(num_layers=size.blocks, num_attention_heads=size.heads or 24)
    return model, {
        "hidden_states": torch.randn(1, side * side, 64),
        "encoder_hidden_states": torch.randn(1, size.text or 77, 3584),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, side, side)]],
    }


def qwen_image_edit(size: Size) -> Case:
    """Two prompts of different lengths. Half of each sample's tokens are the picture that is edited."""
    side, text = math.isqrt(size.tokens // 2), size.text or 77
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=size.blocks, num_attention_heads=size.heads or 24, zero_cond_t=True
    )
    return model, {
        "hidden_states": torch.randn(2, 2 * side * side, 64),
        "encoder_hidden_states": torch.randn(2, text, 3584),
        "encoder_hidden_states_mask": torch.arange(text) < torch.tensor([[text // 3], [text]]),
        "timestep": torch.tensor([0.5, 0.5]),
        "img_shapes": [[(1, side, side)] * 2] * 2,
    }


def flux(size: Size) -> Case:
    """`blocks` of each of its two kinds."""
    side, text = math.isqrt(size.tokens), size.text or 512
    model = diffusers.FluxTransformer2DModel(
        num_layers=size.blocks, num_single_layers=size.blocks, num_attention_heads=size.heads or 24
    )
    return model, {
        "hidden_states": torch.randn(1, side * side, 64),
        "encoder_hidden_states": torch.randn(1, text, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side)),
        "txt_ids": torch.zeros(text, 3, dtype=torch.long),
    }


def wan(size: Size) -> Case:
    """The 1.3B model, on four latent frames."""
    side = 2 * math.isqrt(size.tokens // 4)
    model = diffusers.WanTransformer3DModel(num_layers=size.blocks, num_attention_heads=size.heads or 12, ffn_dim=8960)
    return model, {
        "hidden_states": torch.randn(1, 16, 4, side, side),
        "encoder_hidden_states": torch.randn(1, size.text or 512, 4096),
        "timestep": torch.tensor([500]),
    }


MODELS: dict[str, Callable[[Size], Case]] = {make.__name__: make for make in (qwen_image, qwen_image_edit, flux, wan)}


def build(name: str, size: Size, dtype: torch.dtype, device: torch.device) -> Case:
    torch.manual_seed(0)
    with device:
        model, inputs = MODELS[name](size)
    inputs = {key: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for key, x in inputs.items()}
    return nn.Module.to(model, dtype).eval(), {**inputs, "return_dict": False}
