"""What diffusers' pipelines usually give for each parameter of a model's `forward`."""

from typing import Any

import torch
from torch import Tensor

from rewriter.cli.sources.made_up_call import Call, Maker

PADDING_MASKS = ("encoder_hidden_states_mask", "encoder_attention_mask", "encoder_mask", "text_embedding_mask")
_CLIP_TOKENS = 257
_SIGLIP_TOKENS = 729
_GLYPH_TOKENS = 128


def nothing(call: Call) -> None:
    return None


def when(key: str, maker: Maker) -> Maker:
    """For an argument that only some configs take."""
    return lambda call: maker(call) if call.option(key) else None


def _timestep(call: Call) -> Tensor:
    """Pipelines that pack their latents into tokens also cast the timestep."""
    return call.times(dtype=call.dtype if "L" in call.layout else torch.float32)


def _pooled(call: Call) -> Tensor:
    return call.batched(call.setting("pooled_projection_dim", "in_text_dim2"))


def _rope_axes(call: Call) -> int:
    return len(call.setting("axes_dims_rope"))


def _clip_tokens(call: Call) -> Tensor:
    pictures = 2 if call.option("pos_embed_seq_len") else 1  # the first and the last frame
    return call.random(call.batch * pictures, _CLIP_TOKENS, call.setting("image_dim"))


def _siglip_tokens(call: Call) -> Tensor | None:
    width = call.option("image_embed_dim", "image_proj_dim")
    return call.batched(_SIGLIP_TOKENS, width) if width else None


def _added_conditions(call: Call) -> dict[str, Any]:
    if call.option("addition_embed_type") != "text_time":
        return {"resolution": call.batched(2), "aspect_ratio": call.batched(1)}
    # SDXL embeds two sizes and a corner. Its refiner has one score in place of a size.
    each, whole = call.setting("addition_time_embed_dim"), call.setting("projection_class_embeddings_input_dim")
    count = 5 if whole == 2560 else 6
    return {"text_embeds": call.batched(whole - count * each), "time_ids": call.batched(count)}


def _zero_labels(call: Call) -> Tensor:
    return torch.zeros(call.batch, dtype=torch.long)


def _class_labels(call: Call) -> Tensor | None:
    is_taken = call.option("num_class_embeds") or call.option("norm_type") == "ada_norm_zero"
    return _zero_labels(call) if is_taken else None


def _pair(call: Call) -> Tensor:
    return call.batched(2)


MAKERS: dict[str, Maker] = {
    "hidden_states": Call.latents,
    "sample": Call.latents,
    "encoder_hidden_states": Call.text,
    **dict.fromkeys(PADDING_MASKS, Call.text_mask),
    **dict.fromkeys(["timestep", "t"], _timestep),
    "timestep_r": when("use_meanflow", _timestep),
    "target_timestep": when("flow_map", _timestep),
    "timestep_cond": when("time_cond_proj_dim", lambda call: call.batched(call.setting("time_cond_proj_dim"))),
    "additional_t_cond": when("use_additional_t_cond", _zero_labels),
    "ofs": when("ofs_embed_dim", Call.times),
    "guidance": when("guidance_embeds", Call.times),
    "class_labels": _class_labels,
    "pooled_projections": _pooled,
    "added_cond_kwargs": _added_conditions,
    **dict.fromkeys(["original_size", "target_size", "crop_coords"], _pair),
    "img_ids": lambda call: call.positions(_rope_axes(call)).to(call.dtype),
    "txt_ids": lambda call: torch.zeros(call.text_tokens, _rope_axes(call), dtype=call.dtype),
    "img_shapes": lambda call: [[(1, call.rows, call.columns)]] * call.batch,
    "text_rope_pos": lambda call: torch.arange(call.text_tokens),
    "num_frames": lambda call: call.frames,
    "height": lambda call: call.rows,
    "width": lambda call: call.columns,
    "encoder_hidden_states_image": when("image_dim", _clip_tokens),
    "image_embeds": _siglip_tokens,
    "encoder_hidden_states_2": when(
        "text_embed_2_dim", lambda call: call.batched(_GLYPH_TOKENS, call.setting("text_embed_2_dim"))
    ),
    "encoder_attention_mask_2": when("text_embed_2_dim", lambda call: call.all_valid(_GLYPH_TOKENS)),
}
