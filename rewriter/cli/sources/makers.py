"""The inputs that take more than a shape to describe. diffusers.json names each of these as a "maker"."""

from typing import Any

import torch
from torch import Tensor

from rewriter.cli.sources.call import Call
from rewriter.errors import RewriteError

_CLIP_TOKENS = 257
_QWEN_LAYERS = 4  # the default of Qwen-Image's layered pipeline

latents = Call.latents
text_mask = Call.text_mask


def timestep(call: Call) -> Tensor:
    """Pipelines that pack their latents into tokens also cast the timestep."""
    return torch.rand(call.batch, dtype=call.dtype if "L" in call.layout else torch.float32)


def class_labels(call: Call) -> Tensor | None:
    is_taken = call.option("num_class_embeds") or call.option("norm_type") == "ada_norm_zero"
    return torch.zeros(call.batch, dtype=torch.long) if is_taken else None


def added_conditions(call: Call) -> dict[str, Tensor]:
    if call.option("addition_embed_type") != "text_time":
        return {"resolution": call.batched(2), "aspect_ratio": call.batched(1)}
    # SDXL embeds two sizes and a corner. Its refiner has one score in place of a size.
    each, whole = call.setting("addition_time_embed_dim"), call.setting("projection_class_embeddings_input_dim")
    count = 5 if whole == 2560 else 6
    return {"text_embeds": call.batched(whole - count * each), "time_ids": call.batched(count)}


def clip_tokens(call: Call) -> Tensor:
    pictures = 2 if call.option("pos_embed_seq_len") else 1  # the first and the last frame
    return call.random(call.batch * pictures, _CLIP_TOKENS, call.setting("image_dim"))


def image_ids(call: Call) -> Tensor:
    return call.positions(len(call.setting("axes_dims_rope"))).to(call.dtype)


def text_ids(call: Call) -> Tensor:
    return torch.zeros(call.text_tokens, len(call.setting("axes_dims_rope")), dtype=call.dtype)


def text_positions(call: Call) -> Tensor:
    return torch.arange(call.text_tokens)


def joint_positions(call: Call) -> Tensor:
    """The prompt's tokens come first, and are all at the origin."""
    return torch.nn.functional.pad(call.positions(), (0, 0, call.text_tokens, 0))


def joint_mask(call: Call) -> Tensor:
    return torch.nn.functional.pad(call.text_mask(), (0, call.tokens), value=True)


def text_mask_per_frame(call: Call) -> Tensor:
    return call.text_mask().repeat_interleave(call.frames, 0)


def picture_shapes(call: Call) -> list[list[tuple[int, int, int]]]:
    return [[(1, call.rows, call.columns)] * _pictures(call)] * call.batch


def picture_latents(call: Call) -> Tensor:
    return call.latents(L=_pictures(call) * call.tokens)


def _pictures(call: Call) -> int:
    """Qwen-Image's editing adds the given picture; its layering adds that and the layers."""
    if call.option("use_layer3d_rope"):
        return _QWEN_LAYERS + 2
    return 2 if call.option("zero_cond_t") else 1


def rope_table(call: Call) -> tuple[Tensor, Tensor]:
    patches = call.patches // (call.option("patch_size_t") or 1)
    angles = torch.rand(patches, call.setting("attention_head_dim") // 2).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def allegro_rope(call: Call) -> Any:
    patch, width = call.setting("patch_size"), call.setting("attention_head_dim") // 3
    sizes = call.frames, call.rows // patch, call.columns // patch
    grid = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    angles = [torch.rand(size, width) for size in sizes]
    return [(x.cos(), x.sin()) for x in angles], [axis.reshape(1, -1) for axis in grid]


def lumina_rope(call: Call) -> Tensor:
    pairs = call.setting("hidden_size") // call.setting("num_attention_heads") // 2
    angles = torch.rand(call.rows, call.columns, pairs)
    return torch.polar(torch.ones_like(angles), angles)


def inpaint_latents(call: Call) -> Tensor | None:
    """A mask and a masked video, as in EasyAnimate's 33 channels."""
    extra = call.setting("in_channels") - call.setting("out_channels")
    return call.latents(C=extra) if extra > 0 and extra % call.setting("out_channels") else None


def control_latents(call: Call) -> Tensor | None:
    """Whole videos, as in EasyAnimate's 48 channels."""
    extra = call.setting("in_channels") - call.setting("out_channels")
    return call.latents(C=extra) if extra > 0 and not extra % call.setting("out_channels") else None


def kandinsky_latents(call: Call) -> Tensor:
    """A conditioning latent and its mask may follow the noisy one."""
    return call.latents(C=2 * call.setting("channels") + 1) if call.option("visual_cond") else call.latents()


def kandinsky_positions(call: Call) -> list[Tensor]:
    sizes = zip((call.frames, call.rows, call.columns), call.setting("patch_size"), strict=True)
    return [torch.arange(size // patch) for size, patch in sizes]


def fibo_layers(call: Call) -> list[Tensor]:
    blocks = call.setting("num_layers") + call.setting("num_single_layers")
    return [call.batched(call.text_tokens, call.setting("text_encoder_dim")) for _ in range(blocks)]


def fibo_2_text(call: Call) -> Tensor:
    return call.batched(1 + len(call.setting("injection_layer_ids")), call.text_tokens, call.setting("text_width"))


def frame_rates(call: Call) -> list[int]:
    return [1] * call.batch


def z_image_latents(call: Call) -> list[Tensor]:
    return list(call.latents().unsqueeze(2))


def z_image_prompts(call: Call) -> list[Tensor]:
    if call.is_padded and call.batch == 1:
        raise RewriteError("Z-Image pads a prompt only to a longer one, so --padded needs --batch 2 or more")
    return [call.random(length, call.setting("text_width")) for length in call.text_lengths()]
