"""Diffusion transformers at their real widths, with random weights and few blocks, and inputs for them."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial

import diffusers
import torch

from rewriter.benchmark import cases
from rewriter.benchmark.cases import Call


def qwen_image(args: Namespace) -> Call:
    model, inputs = cases.qwen_image(args.blocks, args.tokens, args.heads, args.text)
    if args.inner:
        model.transformer_blocks[-1].register_forward_hook(lambda _, __, out: (out[0], out[1] + out[0][:, :1]))
    return model, inputs


def qwen_image_edit(args: Namespace) -> Call:
    """Two prompts of different lengths. Half of each sample's tokens are the picture that is edited."""
    side, text = math.isqrt(args.tokens // 2), args.text or 77
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=args.blocks, num_attention_heads=args.heads or 24, zero_cond_t=True
    )
    return model, {
        "hidden_states": torch.randn(2, 2 * side * side, 64),
        "encoder_hidden_states": torch.randn(2, text, 3584),
        "encoder_hidden_states_mask": torch.arange(text) < torch.tensor([[text // 3], [text]]),
        "timestep": torch.tensor([0.5, 0.5]),
        "img_shapes": [[(1, side, side)] * 2] * 2,
    }


def flux(args: Namespace) -> Call:
    """`blocks` of each of its two kinds."""
    side, text = math.isqrt(args.tokens), args.text or 512
    model = diffusers.FluxTransformer2DModel(
        num_layers=args.blocks, num_single_layers=args.blocks, num_attention_heads=args.heads or 24
    )
    return model, {
        "hidden_states": torch.randn(1, side * side, 64),
        "encoder_hidden_states": torch.randn(1, text, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side)),
        "txt_ids": torch.zeros(text, 3, dtype=torch.long),
    }


def wan(args: Namespace) -> Call:
    """The 1.3B model, on four latent frames."""
    side = 2 * math.isqrt(args.tokens // 4)
    model = diffusers.WanTransformer3DModel(num_layers=args.blocks, num_attention_heads=args.heads or 12, ffn_dim=8960)
    return model, {
        "hidden_states": torch.randn(1, 16, 4, side, side),
        "encoder_hidden_states": torch.randn(1, args.text or 512, 4096),
        "timestep": torch.tensor([500]),
    }


MODELS: dict[str, Callable[[Namespace], Call]] = {
    make.__name__: make for make in (qwen_image, qwen_image_edit, flux, wan)
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", choices=MODELS, default="qwen_image")
    parser.add_argument("--device", type=torch.device, default="cpu", help="any torch device")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of the model")
    parser.add_argument("--blocks", type=int, default=2, help="Qwen-Image has 60")
    parser.add_argument(
        "--inner", action="store_true", help="Qwen-Image's last block is like the other 59: its text is used"
    )
    parser.add_argument("--heads", type=int, help="of 128 channels each, instead of the real number")
    parser.add_argument("--tokens", type=int, default=4096, help="of the image or video, rounded down to a grid")
    parser.add_argument("--text", type=int, help="text tokens, instead of 77 for Qwen-Image and 512 for the others")


def build(args: Namespace, device: torch.device) -> cases.Case:
    return cases.built(partial(MODELS[args.model], args), device, getattr(torch, args.dtype))
