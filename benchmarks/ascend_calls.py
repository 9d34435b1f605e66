"""Counts the operator calls of one Qwen-Image block: eager, MindIE-SD alone, and rewriter.

    for way in eager mindiesd rewriter; do tests/ascend/simulate benchmarks/ascend_calls.py $way; done

Each way needs a process of its own, because MindIE-SD reads its switches once.
A block's count is the difference between two depths, so it leaves out the model's ends. What is prepared
once per step is counted apart. Views and allocations launch nothing, and are not counted.
"""

import argparse
from collections import Counter
from typing import Any

import torch
from diffusers import QwenImageTransformer2DModel
from torch.profiler import ProfilerActivity, profile

import rewriter

_FREE = {"aten::empty", "aten::empty_like", "aten::empty_strided", "aten::_unsafe_view", "aten::resolve_conj"}
DEPTHS = (2, 3)


def _launches(event: Any) -> bool:
    namespace, _, name = event.name.partition("::")
    if event.name in _FREE:
        return False
    if namespace != "aten":
        return True
    packet = getattr(torch.ops.aten, name)
    is_view = any(getattr(packet, overload).is_view for overload in packet.overloads()) or name in (
        "type_as",
        "dropout",
    )
    return not is_view or any(map(_launches, event.cpu_children))


def _outermost(events: Any) -> list[Any]:
    operators = []
    for event in events:
        is_operator = event.name.partition("::")[0] in ("aten", "npu", "mindiesd")
        operators += [event] if is_operator else _outermost(event.cpu_children)
    return operators


def calls_per_step(way: str, depth: int, padded: bool) -> Counter[str]:
    device = "npu" if torch.npu.is_available() else "cpu"
    model = QwenImageTransformer2DModel(num_layers=depth, num_attention_heads=2).to(device).bfloat16().eval()
    inputs = {
        "hidden_states": torch.randn(2, 24, 64, device=device).bfloat16(),
        "encoder_hidden_states": torch.randn(2, 9, 3584, device=device).bfloat16(),
        "encoder_hidden_states_mask": (torch.arange(9) < torch.tensor([[3], [9]])).to(device) if padded else None,
        "timestep": torch.rand(2, device=device).bfloat16(),
        "img_shapes": [[(1, 4, 6)]] * 2,
    }
    if way == "mindiesd":
        from mindiesd.compilation import MindieSDBackend

        model = torch.compile(model, backend=MindieSDBackend(), fullgraph=True)
    elif way == "rewriter":
        rewriter.optimize(model, "ascend", strict=True)
    with torch.no_grad():
        model(**inputs)
        with profile(activities=[ProfilerActivity.CPU]) as recorded:
            model(**inputs)
    roots = [event for event in recorded.events() if event.cpu_parent is None]
    return Counter(event.name for event in _outermost(roots) if _launches(event))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("way", choices=["eager", "mindiesd", "rewriter"])
    parser.add_argument("--no-mask", action="store_true", help="prompts of one length")
    args = parser.parse_args()
    shallow, deep = (calls_per_step(args.way, depth, not args.no_mask) for depth in DEPTHS)
    block = deep - shallow
    rest = shallow.total() - DEPTHS[0] * block.total()
    print(f"{args.way}: {block.total()} per block, {rest} once per step, {rest + 60 * block.total()} for 60 blocks")
    print(", ".join(f"{count} {name}" for name, count in block.most_common()))


if __name__ == "__main__":
    main()
