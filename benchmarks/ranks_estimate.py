"""An estimate of a step on 8 chips, from a preview's bytes and the model's arithmetic. It runs nothing on a chip.

It assumes half of each chip's published bf16 rate and of its links' speed, 30 µs for each collective, and no overlap.
"""

from argparse import Namespace

import diffusers
import models
import torch
from torch.utils.flop_counter import FlopCounterMode

import rewriter
from rewriter.benchmark import cases

RANKS, SHARE, LATENCY = 8, 0.5, 30e-6
CHIPS = {"H100 SXM": ("cuda", 989e12, 450e9), "Ascend 910B": ("ascend", 313e12, 196e9)}  # FLOP/s, and bytes/s one way


def wan_14b() -> cases.Call:
    """81 frames of 720 by 1280, which are 75,600 tokens."""
    model = diffusers.WanTransformer3DModel(num_layers=40, num_attention_heads=40, ffn_dim=13824)
    inputs = {"hidden_states": torch.randn(1, 16, 21, 90, 160), "encoder_hidden_states": torch.randn(1, 512, 4096)}
    return model, {**inputs, "timestep": torch.tensor([500])}


MODELS = {
    "Qwen-Image, 4,096 tokens": lambda: models.qwen_image(Namespace(blocks=60, tokens=4096, heads=0, text=0, inner=0)),
    "Wan 14B, 75,600 tokens": wan_14b,
}


@torch.no_grad()
def main() -> None:
    print("| model | chip | collectives | MB that a rank sends | estimated speed-up |")
    for name, make in MODELS.items():
        model, inputs = cases.built(make, torch.device("meta"), torch.bfloat16)
        with FlopCounterMode(display=False) as counter:
            model(**inputs)
        for chip, (platform, rate, link) in CHIPS.items():
            collectives = rewriter.find_matches(model, (), inputs, platform=platform, ranks=RANKS).collectives
            sent, alone = sum(x.bytes for x in collectives), counter.get_total_flops() / (SHARE * rate)
            together = alone / RANKS + sent / (SHARE * link) + LATENCY * len(collectives)
            print(f"| {name} | {chip} | {len(collectives)} | {sent / 1e6:,.0f} | {alone / together:.1f} |", flush=True)


if __name__ == "__main__":
    main()
