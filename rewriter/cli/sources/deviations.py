"""How the pipelines of some model classes depart from the conventions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rewriter.cli.sources.conventions import MAKERS, nothing, when
from rewriter.cli.sources.errors import SourceError
from rewriter.cli.sources.made_up_call import Call, Maker

_LAYERS = 4  # the default of Qwen-Image's layered pipeline
_AUDIO_TOKENS = 126


@dataclass(frozen=True)
class Deviation:
    layout: str = ""  # see Call.layout; by default it follows from the class's name and parameters
    shrink: int | Callable[[Any], int] = 0  # pixels along a latent's side, or a function of the config that gives them
    frame_shrink: int = 4
    text_tokens: int | str = 512  # or the config's key for it
    mask: str = ""  # the parameter that tells of padding, where its name is not one of the usual ones
    needs_mask: bool = False  # even with no padding, though the parameter has a default
    has_own_size: bool = False  # the config's `sample_size` is the default, since its positions may go no further
    makers: Mapping[str, Maker] = field(default_factory=dict)


def _unless_on_meta(maker: Maker) -> Maker:
    """For an optional input whose values the model reads."""
    return lambda call: None if next(call.model.parameters()).is_meta else maker(call)


def _qwen_pictures(call: Call) -> int:
    """Editing adds the given picture; layering adds that and the layers."""
    return _LAYERS + 2 if call.option("use_layer3d_rope") else 2 if call.option("zero_cond_t") else 1


def _wan_shrink(config: Any) -> int:
    return 16 if config.out_channels == 48 else 8  # the VAE with 48 channels, of Wan 2.2 5B, shrinks more


def _z_image_prompts(call: Call) -> list[Tensor]:
    if call.is_padded and call.batch == 1:
        raise SourceError("Z-Image pads a prompt only to a longer one, so --padded needs --batch 2 or more")
    return [call.random(length, call.text_width) for length in call.text_lengths()]


def _joint_mask(call: Call) -> Tensor:
    return torch.cat([call.text_mask(), call.all_valid(call.tokens)], 1)


def _rope_table(call: Call, tokens: int) -> tuple[Tensor, ...]:
    angles = torch.rand(tokens, call.setting("attention_head_dim") // 2).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def _cogvideo_rope(call: Call) -> tuple[Tensor, ...]:
    patch = call.setting("patch_size") ** 2 * (call.option("patch_size_t") or 1)
    return _rope_table(call, _cogvideo_frames(call) * call.rows * call.columns // patch)


def _cogvideo_frames(call: Call) -> int:
    """The pipeline pads them to whole patches."""
    return call.frames + -call.frames % (call.option("patch_size_t") or 1)


def _allegro_rope(call: Call) -> Any:
    patch, width = call.setting("patch_size"), call.setting("attention_head_dim") // 3
    sizes = call.frames, call.rows // patch, call.columns // patch
    grid = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    angles = [torch.rand(size, width) for size in sizes]
    return [(x.cos(), x.sin()) for x in angles], [axis.reshape(1, -1) for axis in grid]


def _lumina_rope(call: Call) -> Tensor:
    pairs = call.setting("hidden_size") // call.setting("num_attention_heads") // 2
    angles = torch.rand(call.rows, call.columns, pairs)
    return torch.polar(torch.ones_like(angles), angles)


def _kandinsky_latents(call: Call) -> Tensor:
    """A conditioning latent and its mask may follow the noisy one."""
    return call.latents(C=2 * call.channels + 1 if call.option("visual_cond") else call.channels)


def _kandinsky_positions(call: Call) -> list[Tensor]:
    sizes = zip((call.frames, call.rows, call.columns), call.setting("patch_size"), strict=True)
    return [torch.arange(size // patch) for size, patch in sizes]


def _fibo_layers(call: Call) -> list[Tensor]:
    blocks = call.setting("num_layers") + call.setting("num_single_layers")
    return [call.text(call.setting("text_encoder_dim")) for _ in range(blocks)]


def _cosmos_text(call: Call) -> Tensor:
    return call.text(call.option("crossattn_proj_in_channels") if call.option("use_crossattn_projection") else None)


def _frame_times(call: Call) -> Tensor:
    return call.times(call.frames)


def _cast_times(call: Call) -> Tensor:
    return call.times(dtype=call.dtype)


_COGVIDEO = Deviation(
    "BFCHW",
    text_tokens="max_text_seq_length",
    makers={
        "hidden_states": lambda call: call.latents(F=_cogvideo_frames(call)),
        "image_rotary_emb": when("use_rotary_positional_embeddings", _cogvideo_rope),
    },
)
_UNPOOLED: dict[str, Maker] = {"pooled_projections": nothing}

DEVIATIONS: dict[str, Deviation] = {
    "AllegroTransformer3DModel": Deviation(makers={"image_rotary_emb": _allegro_rope}),
    "AnyFlowTransformer3DModel": Deviation("BFCHW", makers={"timestep": _frame_times, "r_timestep": _frame_times}),
    "AuraFlowTransformer2DModel": Deviation(text_tokens=256, has_own_size=True),
    "BriaFibo2Transformer2DModel": Deviation(
        shrink=16,
        makers={
            "encoder_hidden_states": lambda call: call.batched(
                1 + len(call.setting("injection_layer_ids")), call.text_tokens, call.text_width
            )
        },
    ),
    "BriaFiboTransformer2DModel": Deviation(makers={**_UNPOOLED, "text_encoder_layers": _fibo_layers}),
    "BriaTransformer2DModel": Deviation(makers=_UNPOOLED),
    "ChromaTransformer2DModel": Deviation(mask="attention_mask", makers={"attention_mask": _joint_mask}),
    "CogVideoXTransformer3DModel": _COGVIDEO,
    "CogView4Transformer2DModel": Deviation(mask="attention_mask"),
    "ConsisIDTransformer3DModel": _COGVIDEO,
    "CosmosTransformer3DModel": Deviation(
        mask="attention_mask",
        makers={
            "encoder_hidden_states": _cosmos_text,
            "padding_mask": when("concat_padding_mask", lambda call: call.random(1, 1, call.rows, call.columns)),
        },
    ),
    "DiTTransformer2DModel": Deviation(has_own_size=True),
    "GlmImageTransformer2DModel": Deviation(
        makers={
            "prior_token_id": lambda call: call.all_valid(call.tokens // call.setting("patch_size") ** 2).long(),
            # It is an index, whose values are read.
            "prior_token_drop": lambda call: torch.zeros(
                call.batch, call.tokens // call.setting("patch_size") ** 2, dtype=torch.bool, device="cpu"
            ),
        }
    ),
    "HunyuanDiT2DModel": Deviation(
        text_tokens="text_len",
        needs_mask=True,
        makers={
            "timestep": _cast_times,
            "encoder_hidden_states_t5": lambda call: call.batched(
                call.setting("text_len_t5"), call.setting("cross_attention_dim_t5")
            ),
            "text_embedding_mask_t5": lambda call: call.all_valid(call.setting("text_len_t5")),
            "image_meta_size": lambda call: call.batched(6),
            "style": lambda call: torch.zeros(call.batch, dtype=torch.long),
            "image_rotary_emb": lambda call: _rope_table(call, call.tokens // call.setting("patch_size") ** 2),
        },
    ),
    "HunyuanImageTransformer2DModel": Deviation(
        shrink=32,
        makers={
            **{name: _unless_on_meta(MAKERS[name]) for name in ("encoder_hidden_states_2", "encoder_attention_mask_2")},
            "timestep": _cast_times,
            "timestep_r": when("use_meanflow", _cast_times),
            "guidance": when("guidance_embeds", _cast_times),
        },
    ),
    "Kandinsky5Transformer3DModel": Deviation(
        "BFHWC", makers={"hidden_states": _kandinsky_latents, "visual_rope_pos": _kandinsky_positions}
    ),
    "Kandinsky6Transformer3DModel": Deviation(
        "BFHWC",
        makers={
            "hidden_states": _kandinsky_latents,
            "audio_hidden_states": lambda call: call.batched(_AUDIO_TOKENS, call.setting("in_audio_dim")),
        },
    ),
    "Krea2Transformer2DModel": Deviation(
        "BLC",
        makers={
            "encoder_hidden_states": lambda call: call.batched(
                call.text_tokens, call.setting("num_text_layers"), call.text_width
            ),
            "position_ids": Call.joint_positions,
        },
    ),
    "LTX2VideoTransformer3DModel": Deviation(
        "BLC",
        shrink=32,
        frame_shrink=8,
        makers={
            "audio_hidden_states": lambda call: call.batched(_AUDIO_TOKENS, call.setting("audio_in_channels")),
            "encoder_hidden_states": lambda call: call.text(
                None if call.option("use_prompt_embeddings") else call.setting("cross_attention_dim")
            ),
            "audio_encoder_hidden_states": lambda call: call.text(
                None if call.option("use_prompt_embeddings") else call.setting("audio_cross_attention_dim")
            ),
            "audio_encoder_attention_mask": lambda call: call.text_mask() if call.is_padded else None,
            "audio_num_frames": lambda call: _AUDIO_TOKENS,
            "sigma": Call.times,
        },
    ),
    "LTXVideoTransformer3DModel": Deviation("BLC", shrink=32, frame_shrink=8, text_tokens=128),
    "LatteTransformer3DModel": Deviation(
        frame_shrink=1,
        has_own_size=True,
        makers={"encoder_attention_mask": lambda call: call.text_mask().repeat_interleave(call.frames, 0)},
    ),
    "LuminaNextDiT2DModel": Deviation(
        text_tokens=256, makers={"image_rotary_emb": _lumina_rope, "cross_attention_kwargs": lambda call: {}}
    ),
    "PAN2Transformer3DModel": Deviation(shrink=16),
    "PRXTransformer2DModel": Deviation(mask="attention_mask"),
    "QwenImageTransformer2DModel": Deviation(
        makers={
            "hidden_states": lambda call: call.latents(L=_qwen_pictures(call) * call.tokens),
            "img_shapes": lambda call: [[(1, call.rows, call.columns)] * _qwen_pictures(call)] * call.batch,
            "guidance": nothing,
        }
    ),
    "SD3Transformer2DModel": Deviation(text_tokens=333),
    "SanaTransformer2DModel": Deviation(shrink=32, text_tokens=300),
    "SkyReelsV2Transformer3DModel": Deviation(
        makers={"fps": when("inject_sample_info", lambda call: [1] * call.batch)}
    ),
    "UNet2DConditionModel": Deviation(text_tokens=77),
    "WanTransformer3DModel": Deviation(shrink=_wan_shrink),
    "WanVACETransformer3DModel": Deviation(
        makers={"control_hidden_states": lambda call: call.latents(C=call.setting("vace_in_channels"))}
    ),
    "ZImageTransformer2DModel": Deviation(
        "BCHW",
        mask="cap_feats",
        makers={"x": lambda call: list(call.latents().unsqueeze(2)), "cap_feats": _z_image_prompts},
    ),
}
