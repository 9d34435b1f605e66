"""A tiny Qwen-Image. Norm weights and modulation are random, since ones and zeros hide faults."""

import diffusers
import torch
from diffusers import QwenImageTransformer2DModel

VARIANTS = {
    "base": {},
    "edit": {"zero_cond_t": True},
    "layered": {"use_layer3d_rope": True, "use_additional_t_cond": True},
}


def counts(blocks=2):
    return {
        "gelu_mlp": 2 * blocks,
        "rms_norm": 4 * blocks + 1,
        "modulated_norm": 4 * blocks + 1,
        "rope": 4 * blocks,
        "attention": blocks,
        "gated_residual": 4 * blocks,
    }


def tiny(variant="base", dtype=torch.float32, blocks=2, heads=2, head_size=16):
    torch.manual_seed(0)
    model = QwenImageTransformer2DModel(
        num_layers=blocks,
        in_channels=16,
        out_channels=4,
        attention_head_dim=head_size,
        num_attention_heads=heads,
        joint_attention_dim=32,
        axes_dims_rope=(head_size // 4, head_size * 3 // 8, head_size * 3 // 8),
        **VARIANTS[variant],
    )
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return torch.nn.Module.to(model, dtype).eval()


def inputs(variant="base", dtype=torch.float32, batch=2, grid=(4, 6), text=9, valid=None):
    """`valid` gives each prompt's length, and so a padding mask."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(1, *grid)] + {"base": [], "edit": [(1, 2, 4)], "layered": [(1, *grid)] * 2}[variant]
    tokens = sum(height * width for _, height, width in shapes)
    given = {
        "hidden_states": torch.randn(batch, tokens, 16, generator=generator).bfloat16().to(dtype),
        "encoder_hidden_states": torch.randn(batch, text, 32, generator=generator).bfloat16().to(dtype),
        "timestep": (torch.arange(1, batch + 1) / 4).to(dtype),
        "img_shapes": [shapes] * batch,
        "return_dict": False,
    }
    if valid is not None:
        given["encoder_hidden_states_mask"] = torch.arange(text) < torch.tensor(valid)[:, None]
    if variant == "layered":
        given["additional_t_cond"] = torch.arange(batch) % 2
    return given


def pipeline(edit=False):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 2],
        num_res_blocks=1,
        temperal_downsample=[False],
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )
    parts = {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "vae": vae.eval(),
        "text_encoder": None,
        "tokenizer": None,
    }
    if edit:
        pipe = diffusers.QwenImageEditPipeline(transformer=tiny("edit"), processor=None, **parts)
    else:
        pipe = diffusers.QwenImagePipeline(transformer=tiny(), **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def with_text_encoder(pipe):
    import tokenizers
    import transformers

    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32},
    )
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pipe.register_modules(
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config).eval(),
        tokenizer=transformers.Qwen2Tokenizer(vocab={letter: i for i, letter in enumerate(alphabet)}, merges=[]),
    )
    return pipe
