"""A tiny configuration of every transformer class that diffusers exports, with inputs at two sizes."""

import inspect
from dataclasses import dataclass, field, replace
from importlib import import_module

import diffusers.models.transformers
import torch
from torch import arange, nn

from rewriter.cli.sources.call import Call
from rewriter.cli.sources.inputs import inputs_for, padding_mask_of, plan_call
from rewriter.cli.sources.makers import joint_positions
from rewriter.cli.sources.request import Request


def each(value, keys):
    return dict.fromkeys(keys.split(), value)


# A class gets those of these settings that it has, unless its default is None, which turns a part off.
TINY = {
    **each(2, "num_layers num_single_layers num_hidden_layers n_layers nlayers depth dit_depth num_mmdit_layers"),
    **each(2, "num_single_dit_layers num_text_blocks num_visual_blocks mmdit_layers approximator_layers"),
    **each(2, "num_refiner_layers num_attention_heads num_heads n_heads nheads dit_heads n_kv_heads num_kv_heads"),
    **each(2, "num_key_value_heads num_key_value_attention_heads num_cross_attention_heads audio_num_attention_heads"),
    **each(2, "text_num_attention_heads text_num_key_value_heads"),
    **each(16, "attention_head_dim head_dim cross_attention_head_dim audio_attention_head_dim linear_head_dim"),
    **each(32, "hidden_size dim model_dim dit_dim embed_dim token_dim cross_attention_dim caption_projection_dim"),
    **each(32, "audio_cross_attention_dim approximator_hidden_dim time_embed_hidden_dim"),
    **each(48, "ffn_dim ff_dim intermediate_size ffn_hidden_size ff_inner_dim text_intermediate_size vocab_size"),
    **each(24, "joint_attention_dim text_dim text_embed_dim caption_channels cap_feat_dim context_in_dim text_in_dim"),
    **each(24, "in_text_dim in_text_dim2 dit_text_dim llm_features_dim cond_token_dim global_cond_dim text_emb_dim"),
    **each(24, "pooled_projection_dim text_embed_2_dim image_embed_dim image_proj_dim image_dim text_encoder_dim"),
    **each(16, "time_embed_dim time_dim freq_dim adaln_dim adaln_lora_dim condition_dim timestep_embed_dim"),
    **each(16, "multiple_of timestep_guidance_channels timestep_channels"),
    **each(8, "in_channels out_channels in_visual_dim out_visual_dim io_channels latent_dim cond_in_channels"),
    **each(8, "audio_in_channels audio_out_channels in_audio_dim out_audio_dim"),
    **each(2, "mlp_ratio mlp_width_ratio context_mlp_ratio refiner_mlp_ratio"),
    **each((4, 6, 6), "axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim rope_dim_list"),
    "norm_num_groups": 4,
}
SIZES = [{"rows": 6, "columns": 10, "text_tokens": 7}, {"rows": 10, "columns": 14, "text_tokens": 11}]
FRAMES = 3


@dataclass
class Entry:
    config: dict = field(default_factory=dict)
    makers: dict = field(default_factory=dict)  # for the arguments that the product does not make up
    call: dict = field(default_factory=dict)  # the fields of the Call that are the same at both sizes
    sizes: list = field(default_factory=lambda: SIZES)


def exported_classes():
    members = vars(diffusers.models.transformers).items()
    return dict(sorted((name, x) for name, x in members if isinstance(x, type) and issubclass(x, nn.Module)))


def tiny_config(name):
    parameters = inspect.signature(exported_classes()[name].__init__).parameters
    shrunk = {key: TINY[key] for key, x in parameters.items() if key in TINY and x.default is not None}
    return shrunk | ENTRIES[name].config


def build(name):
    """The model, and the keywords of a call at each size."""
    torch.manual_seed(0)
    entry, model = ENTRIES[name], _with_random_weights(exported_classes()[name], tiny_config(name))
    if not hasattr(model, "config"):  # a plain module, of which the makers read the settings all the same
        model.config = tiny_config(name)
    call, _ = plan_call(model, Request(dtype="fp32", batch=2, padded=bool(padding_mask_of(model))))
    call = replace(call, **{"frames": min(call.frames, FRAMES), **entry.call})
    return model, [inputs_for(replace(call, **size | entry.call), entry.makers) for size in entry.sizes]


def _with_random_weights(model_class, config):
    # In this mode torch.empty gives NaNs, which shows the parameters that nothing initializes.
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        model = nn.Module.float(model_class(**config)).eval().requires_grad_(False)
    finally:
        torch.use_deterministic_algorithms(was_on)
    for parameter in model.parameters():
        parameter.nan_to_num_(0)
        if parameter.dim() <= 1 or not parameter.any():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def source(name):
    return import_module(f"diffusers.models.transformers.transformer_{name}")


def nothing(call):
    return None


def text(call, width=None):
    return call.batched(call.text_tokens, width or call.setting("text_width"))


def times(call, *shape):
    return torch.rand(call.batch, *shape)


def all_valid(call, length):
    return torch.ones(call.batch, length, dtype=torch.bool)


def text_ids(call):
    return torch.randint(1, 40, (call.batch, call.text_tokens))


def patches(call):
    return call.tokens // 4


def grid(*sizes):
    return [arange(size) for size in sizes]


def frame_indices(start, count):
    return lambda call: arange(start, start + count).expand(call.batch, -1)


def per_frame(call):
    return times(call, call.frames)


def far_cache(call):
    shape = (2, call.batch, 2, 4 * patches(call), 16)
    return [{"full_cache": call.random(*shape), "compressed_cache": call.random(*shape)} for _ in range(2)]


def packed_sequence(audio_tokens):
    """MiniMax H3 lays out the prompt, the picture and the sound in one row."""

    def tags(call):
        return torch.tensor([1] * call.text_tokens + [0] * call.tokens + [2] * audio_tokens)

    def indices(tag):
        return lambda call: (tags(call) == tag).nonzero()[:, 0]

    return {
        "hidden_states": lambda call: call.latents(C=4 * call.setting("channels")),
        "audio_hidden_states": lambda call: call.batched(audio_tokens, 8),
        "token_tags": tags,
        "timestep_indices": lambda call: tags(call) % 2,
        "position_ids": lambda call: nn.functional.pad(joint_positions(call), (0, 0, 0, audio_tokens)).float(),
        **each(indices(0), "image_indices video_indices"),
        "text_indices": indices(1),
        "audio_indices": indices(2),
        "pdd_step_index": lambda call: 1,
    }


def ideogram_roles(call):
    module = source("ideogram4")
    roles = [module.LLM_TOKEN_INDICATOR] * call.text_tokens + [module.OUTPUT_IMAGE_INDICATOR] * call.tokens
    return torch.tensor([roles] * call.batch)


def omnigen_length(call):
    return call.text_tokens + 1 + patches(call)


def protein_conditions(call):
    return {
        "is_in_context_conditioning": ~all_valid(call, call.tokens),
        "supports_local_latent": all_valid(call, call.tokens),
    }


def refiner_rope(call):
    frames = list(range(call.frames))
    return call.model.build_rotary_emb_for_absolute_positions(call.batch, frames, call.rows, call.columns, "cpu", 24.0)


def camera(call):
    """For each frame, a pose and the focal lengths and centre."""
    pose = torch.eye(4).repeat(call.batch, call.frames, 1, 1)
    pose[..., :3, 3] = 0.1 * call.batched(call.frames, 3)
    lens = torch.tensor([call.columns, call.rows, call.columns / 2, call.rows / 2])
    return torch.cat([pose.flatten(2), lens.expand(call.batch, call.frames, 4)], -1)


def one_axis(layout):
    return {"layout": layout, "frames": 1}


FOUR_AXES = {"axes_dims_rope": (4, 4, 4, 4)}
SPATIAL = {"in_channels": 32, "cross_attention_dim": 24}
COGVIDEO = {"use_rotary_positional_embeddings": True}
H3 = {"rope_freq_dim": 2}
SQUARES = [{"rows": 6, "columns": 6}, {"rows": 10, "columns": 10}]
AS_THEY_ARE = """
    AnyFlowTransformer3DModel AuraFlowTransformer2DModel BriaFiboTransformer2DModel BriaTransformer2DModel
    ChromaTransformer2DModel ChronoEditTransformer3DModel CogView3PlusTransformer2DModel CogView4Transformer2DModel
    FluxTransformer2DModel HunyuanVideo15Transformer3DModel HunyuanVideoTransformer3DModel
    JoyImageEditTransformer3DModel Kandinsky5Transformer3DModel Kandinsky6Transformer3DModel LTX2VideoTransformer3DModel
    LTXVideoTransformer3DModel LongCatImageTransformer2DModel Lumina2Transformer2DModel MochiTransformer3DModel
    MotifVideoTransformer3DModel OvisImageTransformer2DModel PAN2Transformer3DModel SD3Transformer2DModel
    SanaTransformer2DModel SanaVideoTransformer3DModel SkyReelsV2Transformer3DModel WanTransformer3DModel
"""

ENTRIES = {
    **each(Entry(), AS_THEY_ARE),
    "AceStepTransformer1DModel": Entry(
        {"in_channels": 24, "audio_acoustic_hidden_dim": 8, "sliding_window": 8},
        {
            "hidden_states": lambda call: call.latents(C=8),
            "context_latents": lambda call: call.latents(C=16),
            "timestep_r": times,
        },
        one_axis("BLC"),
    ),
    "AllegroTransformer3DModel": Entry({"attention_head_dim": 24, "cross_attention_dim": 48}),
    "AnyFlowFARTransformer3DModel": Entry(
        {},
        {
            **each(per_frame, "timestep r_timestep"),
            "chunk_partition": lambda call: [1, call.frames],
            "kv_cache": far_cache,
            "kv_cache_flag": lambda call: {"num_cached_chunks": 1, "is_cache_step": False},
        },
        {"layout": "BFCHW"},
    ),
    "BriaFibo2Transformer2DModel": Entry(
        {"n_layers": 4, "injection_layer_ids": (1, 3), "min_num_gist_tokens": 4, "max_num_gist_tokens": 8}
        | {"gist_step": 2, "gist_min_text_len": 4, "gist_max_text_len": 12}
    ),
    "CogVideoXTransformer3DModel": Entry(COGVIDEO),
    "ConsisIDTransformer3DModel": Entry(COGVIDEO),
    "Cosmos3OmniTransformer": Entry(
        {"latent_channel": 8, "patch_latent_dim": 32, "rope_axes_dim": (4, 2, 2), "dtype": "float32"},
        {
            "input_ids": lambda call: text_ids(call)[0],
            "text_indexes": lambda call: arange(call.text_tokens),
            "position_ids": lambda call: arange(call.text_tokens + patches(call)).expand(3, -1),
            "und_len": lambda call: call.text_tokens,
            "sequence_length": lambda call: call.text_tokens + patches(call),
            "vision_tokens": lambda call: [call.latents()],
            "vision_token_shapes": lambda call: [(call.frames, call.rows // 2, call.columns // 2)],
            **each(
                lambda call: call.text_tokens + arange(patches(call)),
                "vision_sequence_indexes vision_mse_loss_indexes",
            ),
            "vision_timesteps": lambda call: torch.full((patches(call),), 500.0),
            "vision_noisy_frame_indexes": lambda call: [arange(call.frames)],
        },
        {"layout": "BCFHW", "batch": 1, "frames": FRAMES},
    ),
    # The padding mask would need torchvision.
    "CosmosTransformer3DModel": Entry({"concat_padding_mask": False, "max_size": (8, 32, 32)}),
    "DiTTransformer2DModel": Entry({"num_embeds_ada_norm": 10}, sizes=SQUARES),
    "DreamLiteTransformer2DModel": Entry(SPATIAL | {"qk_norm": "rms_norm"}),
    "DualTransformer2DModel": Entry(SPATIAL, call={"text_tokens": 77 + 257}),
    "ErnieImageTransformer2DModel": Entry(
        {}, {"text_bth": text, "text_lens": lambda call: torch.tensor(call.text_lengths())}, {"is_padded": True}
    ),
    "EasyAnimateTransformer3DModel": Entry({"in_channels": 8, "out_channels": 8, "patch_size": 2}),
    "Flux2Transformer2DModel": Entry(FOUR_AXES),
    "Flux3Transformer2DModel": Entry(FOUR_AXES),
    "GlmImageTransformer2DModel": Entry({"prior_vq_quantizer_codebook_size": 16}),
    "HeliosTransformer3DModel": Entry(
        {},
        {
            "latents_history_long": lambda call: call.latents(F=4),
            "latents_history_mid": lambda call: call.latents(F=2),
            "latents_history_short": lambda call: call.latents(F=2),
            "indices_latents_history_long": frame_indices(0, 4),
            "indices_latents_history_mid": frame_indices(4, 2),
            "indices_latents_history_short": frame_indices(6, 2),
            "indices_hidden_states": frame_indices(8, FRAMES),
        },
    ),
    "HiDreamImageTransformer2DModel": Entry(
        {"patch_size": 2, "caption_channels": [24, 24], "llama_layers": [0, 1, 2, 3], "max_resolution": (16, 16)},
        {
            "timesteps": times,
            "img_ids": nothing,
            "pooled_embeds": lambda call: call.batched(24),
            "encoder_hidden_states_t5": lambda call: text(call, 24),
            "encoder_hidden_states_llama3": lambda call: torch.stack([text(call, 24) for _ in range(4)]),
        },
        {"layout": "BCHW"},
    ),
    "HunyuanDiT2DModel": Entry(
        {"in_channels": 4, "patch_size": 2, "num_layers": 6, "cross_attention_dim_t5": 24}
        | {"text_len": 7, "text_len_t5": 5},
        call={"text_tokens": 7},
    ),
    "HunyuanImageTransformer2DModel": Entry(
        {"rope_axes_dim": (8, 8), "text_embed_2_dim": 24},
        {
            "encoder_hidden_states_2": lambda call: call.batched(128, 24),
            "encoder_attention_mask_2": lambda call: all_valid(call, 128),
        },
    ),
    "HunyuanVideoFramepackTransformer3DModel": Entry(
        {"has_image_proj": True, "has_clean_x_embedder": True},
        {
            "image_embeds": lambda call: call.batched(5, 24),
            "latents_history_4x": lambda call: call.latents(F=4),
            "latents_history_2x": lambda call: call.latents(F=2),
            "latents_clean": lambda call: call.latents(F=2),
            "indices_latents_history_4x": lambda call: arange(4),
            "indices_latents_history_2x": lambda call: arange(4, 6),
            "indices_latents_clean": lambda call: arange(6, 8),
            "indices_latents": lambda call: arange(8, 8 + FRAMES),
        },
    ),
    "Ideogram4Transformer2DModel": Entry(
        {"mrope_section": (4, 2, 2)},
        {
            "hidden_states": lambda call: call.latents(L=call.text_tokens + call.tokens),
            "encoder_hidden_states": lambda call: call.batched(
                call.text_tokens + call.tokens, call.setting("text_width")
            ),
            "position_ids": lambda call: joint_positions(call).expand(call.batch, -1, -1),
            "segment_ids": lambda call: all_valid(call, call.text_tokens + call.tokens).long(),
            "indicator": ideogram_roles,
        },
        one_axis("BLC"),
    ),
    "JoyImageEditPlusTransformer3DModel": Entry(
        {},
        {
            "hidden_states": lambda call: call.batched(patches(call), call.setting("channels"), 1, 2, 2),
            "shape_list": lambda call: [[(1, call.rows // 2, call.columns // 2)] * call.frames] * call.batch,
        },
    ),
    "Kandinsky6SRTransformer3DModel": Entry(
        {"nabla_window": (3, 3, 3)},
        {"hidden_states": lambda call: call.latents(C=2 * call.setting("channels") + 1)},
        {"layout": "BFHWC", "frames": 2},
        [{"rows": 8, "columns": 16}, {"rows": 16, "columns": 24}],
    ),
    "KandinskyS2VTransformer3DModel": Entry(
        {"audio_inject_layers": (0, 1)},
        {
            "audio_hidden_states": lambda call: call.batched(2 * call.frames, 8),
            "audio_rope_pos": lambda call: arange(call.frames).repeat_interleave(2),
            "reference_hidden_states": lambda call: call.latents(F=1),
            "memory_hidden_states": lambda call: [call.latents(F=frames) for frames in (4, 2, 2)],
            "visual_rope_pos": lambda call: grid(call.frames, call.rows // 2, call.columns // 2),
            "reference_rope_pos": lambda call: grid(1, call.rows // 2, call.columns // 2),
            "memory_rope_pos": lambda call: [
                grid(frames, call.rows // patch, call.columns // patch) for frames, patch in [(1, 8), (1, 4), (2, 2)]
            ],
        },
        {"layout": "BFHWC", "batch": 1},
        [{"rows": 16, "columns": 16, "text_tokens": 7}, {"rows": 16, "columns": 24, "text_tokens": 11}],
    ),
    "Krea2Transformer2DModel": Entry({"text_hidden_dim": 32, "num_text_layers": 3}),
    "LatteTransformer3DModel": Entry(
        {"in_channels": 4, "out_channels": 8, "patch_size": 2, "cross_attention_dim": 32, "caption_channels": 24}
        | {"norm_type": "ada_norm_single", "video_length": FRAMES, "activation_fn": "gelu-approximate"}
    ),
    "LongCatAudioDiTTransformer": Entry(
        {}, {"attention_mask": lambda call: all_valid(call, call.tokens), "latent_cond": Call.latents}, one_axis("BLC")
    ),
    "LuminaNextDiT2DModel": Entry({"num_kv_heads": 2}),
    "MiniMaxH3ImageTransformer2DModel": Entry(H3, packed_sequence(0), one_axis("BLC")),
    "MiniMaxH3Transformer3DModel": Entry(H3, packed_sequence(5), one_axis("BLC")),
    "MiniMaxMusic3RVQDepthDecoder": Entry({"audio_vocab_size": 16}, {"inputs_embeds": text}),
    "MiniMaxMusic3Transformer1DModel": Entry(
        {"rotary_dim": 8}, {"encoder_hidden_states": lambda call: call.batched(call.tokens, 16)}, one_axis("BCL")
    ),
    "NucleusMoEImageTransformer2DModel": Entry(
        {"num_layers": 6, "num_experts": 4, "moe_intermediate_dim": 24, "capacity_factors": 2.0},
        {"img_shapes": lambda call: [(1, call.rows, call.columns)] * call.batch},
    ),
    "OmniGenTransformer2DModel": Entry(
        {"pad_token_id": 0, "rope_scaling": {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}},
        {
            "input_ids": text_ids,
            "input_img_latents": lambda call: [],
            "input_image_sizes": lambda call: {},
            "attention_mask": lambda call: torch.ones(call.batch, omnigen_length(call), omnigen_length(call)).tril(),
            "position_ids": lambda call: arange(omnigen_length(call)).repeat(call.batch, 1),
        },
    ),
    "PRXTransformer2DModel": Entry({"axes_dim": [8, 8]}),
    "PixArtTransformer2DModel": Entry({"caption_channels": 24, "use_additional_conditions": False}),
    "PriorTransformer": Entry(
        {"embedding_dim": 24, "num_embeddings": 7},
        {
            **each(lambda call: call.batched(24), "hidden_states proj_embedding"),
            "encoder_hidden_states": lambda call: text(call, 24),
            "attention_mask": Call.text_mask,
        },
        {"text_tokens": 7, "is_padded": True},
    ),
    "QwenImage21Transformer2DModel": Entry(
        {},
        {"img_mask": lambda call: (arange(call.text_tokens + patches(call)) >= call.text_tokens).repeat(call.batch, 1)},
    ),
    "QwenImageTransformer2DModel": Entry({"out_channels": 2}),
    "RFD4ProteinaTransformer": Entry(
        {
            **each(16, "dim_cond pair_repr_dim t_emb_dim tri_mult_c"),
            "feats_seq": ("xt_bb_ca", "xt_local_latents", "token_type"),
            "feats_cond_seq": ("time_emb_bb_ca", "time_emb_local_latents"),
            "feats_pair_repr": ("xt_bb_ca_pair_dists",),
            "update_pair_repr_every_n": 1,
        },
        {
            "bb_ca": lambda call: call.latents(C=3),
            "local_latents": Call.latents,
            **each(times, "bb_ca_time local_latents_time"),
            "padding_mask": lambda call: all_valid(call, call.tokens),
            "token_type": lambda call: torch.randint(3, (call.batch, call.tokens)),
            "conditioning": protein_conditions,
        },
        one_axis("BLC"),
        [{"rows": 2, "columns": 5}, {"rows": 2, "columns": 7}],
    ),
    "SanaWMLTX2RefinerTransformer3DModel": Entry(
        {}, {"timestep": lambda call: times(call, call.tokens), "video_rotary_emb": refiner_rope}, {"layout": "BLC"}
    ),
    "SanaWMTransformer3DModel": Entry(
        {"num_layers": 4, "softmax_every_n": 2, "chunk_plucker_channels": 8, "chunk_plucker_post_attn_blocks": 4},
        {
            "timestep": lambda call: 1000 * times(call, 1, call.frames),
            "encoder_hidden_states": lambda call: text(call)[:, None],
            "camera_conditions": camera,
            "chunk_plucker": Call.latents,
        },
    ),
    "StableAudio3DiTModel": Entry(
        {"embed_dim": 64, "num_memory_tokens": 4},
        {"global_hidden_states": lambda call: call.batched(24)},
        one_axis("BCL"),
    ),
    "StableAudioDiTModel": Entry(
        each(32, "global_states_input_dim cross_attention_input_dim"),
        {
            "global_hidden_states": lambda call: call.batched(1, 32),
            "rotary_embedding": lambda call: tuple(call.random(2, call.tokens + 1, 8)),
        },
        one_axis("BCL"),
    ),
    "T5FilmDecoder": Entry(
        {"input_dims": 8, "d_model": 32, "d_kv": 16, "d_ff": 48},
        {
            "encodings_and_masks": lambda call: [(text(call, 32), call.text_mask().float())],
            "decoder_input_tokens": lambda call: call.batched(call.tokens, 8),
            "decoder_noise_time": times,
        },
    ),
    "Transformer2DModel": Entry(SPATIAL | {"norm_type": "layer_norm"}),
    "TransformerTemporalModel": Entry(
        {"in_channels": 32},
        {"hidden_states": lambda call: call.latents(B=call.batch * call.frames), "encoder_hidden_states": nothing},
        {"frames": FRAMES},
    ),
    "WanAnimate2Transformer3DModel": Entry(
        {"in_dim": 16, "out_dim": 8, "text_len": 12},
        {
            **each(lambda call: list(call.latents(C=8)), "hidden_states condition_latents"),
            "encoder_hidden_states": lambda call: list(text(call)),
            "encoder_hidden_states_image": lambda call: call.batched(257, 1280),
            "kv_cache": lambda call: source("wan_animate_2").WanAnimate2KVCache(2),
            "kv_cache_mode": lambda call: "extract",
            "seq_len": patches,
            "offset_grid_sizes": lambda call: torch.tensor([[call.frames, call.rows // 2, call.columns // 2]]),
        },
    ),
    "WanAnimateTransformer3DModel": Entry(
        {
            **each(16, "motion_style_dim motion_encoder_dim face_encoder_hidden_dim motion_encoder_size"),
            **{"in_channels": 20, "latent_channels": 8, "added_kv_proj_dim": 32, "motion_dim": 4},
            **{"face_encoder_num_heads": 2, "inject_face_latents_blocks": 1},
            "motion_encoder_channel_sizes": {"4": 16, "8": 16, "16": 16},
        },
        {
            "pose_hidden_states": lambda call: call.latents(C=8, F=call.frames - 1),
            "face_pixel_values": lambda call: call.batched(3, 4 * call.frames - 7, 16, 16),
        },
    ),
    "WanVACETransformer3DModel": Entry({"vace_layers": [0, 1], "vace_in_channels": 12}),
    # It rounds a prompt up to 32 tokens.
    "ZImageTransformer2DModel": Entry(sizes=[SIZES[0] | {"text_tokens": 39}, SIZES[1] | {"text_tokens": 71}]),
}
