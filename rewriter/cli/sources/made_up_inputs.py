"""Inputs of the shapes that diffusers' pipelines give each transformer, for one picture and one prompt."""

from collections.abc import Callable
from typing import Any

import torch

DTYPE = torch.bfloat16
PIXELS_PER_TOKEN = 16  # along a side: the VAE shrinks by 8, and a token is a patch of 2
_TEXT_TOKENS = 512
_LAYERS = 4  # the default of Qwen-Image's layered pipeline
_LATENT_FRAMES = 21  # Wan's default of 81 frames
_CLIP_TOKENS = 257


def _empty(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=DTYPE)


def _qwen_image(config: Any, height: int, width: int) -> dict[str, Any]:
    rows, columns = height // PIXELS_PER_TOKEN, width // PIXELS_PER_TOKEN
    # Editing adds the given picture; layering adds that and the layers.
    pictures = _LAYERS + 2 if config.use_layer3d_rope else 2 if config.zero_cond_t else 1
    inputs = {
        "hidden_states": _empty(1, pictures * rows * columns, config.in_channels),
        "encoder_hidden_states": _empty(1, _TEXT_TOKENS, config.joint_attention_dim),
        "timestep": _empty(1),
        "img_shapes": [[(1, rows, columns)] * pictures],
    }
    if config.use_additional_t_cond:
        inputs["additional_t_cond"] = torch.zeros(1, dtype=torch.long)
    return inputs


def _flux(config: Any, height: int, width: int) -> dict[str, Any]:
    tokens = (height // PIXELS_PER_TOKEN) * (width // PIXELS_PER_TOKEN)
    return {
        "hidden_states": _empty(1, tokens, config.in_channels),
        "encoder_hidden_states": _empty(1, _TEXT_TOKENS, config.joint_attention_dim),
        "pooled_projections": _empty(1, config.pooled_projection_dim),
        "timestep": _empty(1),
        "img_ids": _empty(tokens, len(config.axes_dims_rope)),
        "txt_ids": _empty(_TEXT_TOKENS, len(config.axes_dims_rope)),
        "guidance": torch.empty(1) if config.guidance_embeds else None,
    }


def _wan(config: Any, height: int, width: int) -> dict[str, Any]:
    shrink = 16 if config.out_channels == 48 else 8  # the VAE with 48 channels, of Wan 2.2 5B, shrinks more
    inputs = {
        "hidden_states": _empty(1, config.in_channels, _LATENT_FRAMES, height // shrink, width // shrink),
        "timestep": torch.empty(1),
        "encoder_hidden_states": _empty(1, _TEXT_TOKENS, config.text_dim),
    }
    if config.image_dim:
        pictures = 2 if config.pos_embed_seq_len else 1  # the first and the last frame
        inputs["encoder_hidden_states_image"] = _empty(pictures, _CLIP_TOKENS, config.image_dim)
    return inputs


INPUTS: dict[str, Callable[[Any, int, int], dict[str, Any]]] = {
    "QwenImageTransformer2DModel": _qwen_image,
    "FluxTransformer2DModel": _flux,
    "WanTransformer3DModel": _wan,
}
