"""Counts a model's launches on the simulated Ascend device: eager, MindIE-SD alone, and rewriter.

    tests/platforms/ascend/simulate benchmarks/ascend_launches.py [CASE...]

A block's count is the difference between two depths, so it leaves out the model's ends and what is done once a step.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
from simulator import CHIP, launches
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import rewriter

DEPTHS = (2, 3)
HALF = torch.float16 if CHIP == "duo" else torch.bfloat16
HEADS = {"num_attention_heads": 2, "attention_head_dim": 128}
Call = tuple[nn.Module, dict[str, Any]]


def step(image: tuple[int, ...], **more: Any) -> dict[str, Any]:
    return {"hidden_states": torch.randn(image), "encoder_hidden_states": torch.randn(2, 9, 32), **more}


def qwen_image(depth: int, *, edit: bool = False) -> Call:
    model = diffusers.QwenImageTransformer2DModel(num_layers=depth, joint_attention_dim=32, zero_cond_t=edit, **HEADS)
    shapes = [(1, 4, 6)] * (2 if edit else 1)
    mask = torch.arange(9) < torch.tensor([[3], [9]])
    return model, step((2, 24 * len(shapes), 64), img_shapes=[shapes] * 2, encoder_hidden_states_mask=mask)


def flux(depth: int) -> Call:
    sizes = {"num_layers": depth, "num_single_layers": depth, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    positions = {"img_ids": torch.randn(24, 3), "txt_ids": torch.randn(9, 3)}
    model = diffusers.FluxTransformer2DModel(**sizes, **HEADS)
    return model, step((2, 24, 64), pooled_projections=torch.randn(2, 32), **positions)


def flux2(depth: int) -> Call:
    sizes = {"num_layers": depth, "num_single_layers": depth, "joint_attention_dim": 32, "guidance_embeds": False}
    positions = {"img_ids": torch.randn(24, 4), "txt_ids": torch.randn(9, 4)}
    return diffusers.Flux2Transformer2DModel(**sizes, **HEADS), step((2, 24, 128), **positions)


def wan(depth: int) -> Call:
    return diffusers.WanTransformer3DModel(num_layers=depth, text_dim=32, ffn_dim=48, **HEADS), step((2, 16, 2, 4, 6))


class Case(NamedTuple):
    build: Callable[[int], Call]
    autocast: bool = False  # over fp32 weights, instead of ones in half precision


CASES = {
    "qwen-image": Case(qwen_image),
    "qwen-image-edit": Case(partial(qwen_image, edit=True)),
    "flux": Case(flux),
    "flux2": Case(flux2),
    "wan": Case(wan),
    "qwen-image-autocast": Case(qwen_image, autocast=True),
}


def with_mindie_alone(model: nn.Module) -> Any:
    from mindiesd.compilation import MindieSDBackend

    torch.compiler.reset()
    return torch.compile(model, backend=MindieSDBackend(), fullgraph=True)


def on_two_ranks(model: nn.Module) -> Any:
    """As the first of a fake group, whose collectives count as one copy each."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("cpu:fake,npu:fake", store=FakeStore(), rank=0, world_size=2)
    return rewriter.optimize(model, strict=True, parallel=True)


# rewriter comes before MindIE-SD alone, so that it is the one to import mindiesd, and the format setting is kept.
WAYS: dict[str, Callable[[nn.Module], Any]] = {
    "eager": lambda model: model,
    "rewriter": partial(rewriter.optimize, strict=True),
    "rewriter without norm_rope_concat": partial(rewriter.optimize, strict=True, disable=["norm_rope_concat"]),
    "rewriter on two ranks": on_two_ranks,
    "MindIE-SD alone": with_mindie_alone,
}


def launches_in_a_step(case: Case, way: str, depth: int) -> Counter[str]:
    dtype = torch.float32 if case.autocast else HALF
    model, inputs = case.build(depth)
    model = WAYS[way](nn.Module.to(model.eval(), "npu", dtype))
    for name, x in {**inputs, "timestep": torch.rand(2)}.items():
        inputs[name] = x.to("npu", dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x
    with torch.no_grad(), torch.autocast("npu", HALF, enabled=case.autocast):
        model(**inputs)
        launches.clear()
        model(**inputs)
    return launches.copy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--names", action="store_true", help="list a block's launches too")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}")
    warnings.filterwarnings("ignore", module="mindiesd|torch_npu|torch._inductor")
    for name in args.cases or CASES:
        for way in args.ways:
            shallow, deep = (launches_in_a_step(CASES[name], way, depth) for depth in DEPTHS)
            block = deep.total() - shallow.total()
            print(
                f"{name}, {way}: {block} for each block, {shallow.total() - DEPTHS[0] * block} once a step", flush=True
            )
            if args.names:
                print("   ", ", ".join(f"{count} {launch}" for launch, count in (deep - shallow).most_common()))


if __name__ == "__main__":
    main()
