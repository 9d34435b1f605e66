"""One process of test_two_processes.py: python two_processes.py FOLDER SEED BACKEND [later]

It writes small models from the seed, and compares each with eager. A later process changes one thing in each.
"""

import importlib
import json
import os
import random
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import rewriter

# Each step has a source, and a value that it takes from there.
STEPS = {
    "constant": ("", "x * {value}"),
    "global": ("GAIN = {value}", "x + GAIN"),
    "default": ("def shifted(x, by={value}):\n    return x - by", "shifted(x)"),
    "dataclass": ("@dataclasses.dataclass\nclass Settings:\n    gain: float = {value}", "x * Settings().gain"),
    "enumeration": ("class Mode(enum.Enum):\n    on = {value}", "x / Mode.on.value"),
    "untraced": ("K = {value}\n@torch.compiler.allow_in_graph\ndef unseen(x):\n    return x * K", "unseen(x)"),
    "assumed": ("@torch.compiler.assume_constant_result\ndef once():\n    return {value}", "x * once()"),
    "tensor constant": ("", "x + torch.tensor([{value}] * 16)"),
    "function": ("act = F.silu if {value} < 3 else F.mish", "act(x)"),
    "patch": ("torch.Tensor.extra_{name} = lambda x: x * {value}", "x.extra_{name}()"),
    "environment": (
        "{value} > 2 and os.environ.setdefault('{name}', '1')",
        "x * (3 if os.environ.get('{name}') else 2)",
    ),
    "slice": ("", "x.roll(int({value}), -1)"),
    "rank": ("", "x * (dist.get_rank() + 2)"),  # this one changes in every later process
}
MODEL = """
import dataclasses, enum, os, torch, torch.distributed as dist, torch.nn.functional as F
{preludes}

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.RMSNorm({width}), torch.nn.Linear({width}, 16)

    def forward(self, x):
        x = self.linear(self.norm(x.repeat(1, {width} // 16)))
        {body}
        return x
"""


def source_of(name, index, target, is_later, draw):
    """The width keeps models from sharing a graph. With no target, nothing changes."""
    others = draw.sample(sorted(STEPS.keys() - {target, "rank"}), 2)
    steps = draw.sample([*others, *filter(None, [target])], 2 + bool(target))
    fields = {step: {"name": name, "value": 3.0 if is_later and step == target else 2.0} for step in steps}
    preludes, lines = ([STEPS[step][part].format(**fields[step]) for step in steps] for part in (0, 1))
    body = "\n        ".join(f"x = {line}" for line in lines)
    return MODEL.format(preludes="\n".join(preludes), body=body, width=16 * (index + 1))


def main(folder, seed, backend, is_later=False):
    dist.init_process_group("fake", rank=int(bool(is_later)), world_size=2, store=FakeStore())
    sys.path.insert(0, folder)
    sys.dont_write_bytecode, draw, results = True, random.Random(seed), {}
    warnings.simplefilter("ignore", rewriter.RewriteWarning)
    for index, target in enumerate([*STEPS, "", ""]):
        name = f"model_{index}"
        Path(folder, f"{name}.py").write_text(source_of(name, index, target, is_later, draw))
        importlib.invalidate_caches()
        model, file = importlib.import_module(name).Block(), Path(folder, f"{name}.rw")
        x = torch.randn(draw.randint(2, 9) + bool(is_later), 16)
        expected, uses_the_file = model(x), index % 2
        if is_later and uses_the_file:
            rewriter.load(model, file, check=False)
        else:
            rewriter.optimize(model, backend=backend, check=False)
        is_right = torch.allclose(model(x), expected, atol=1e-4)
        results[f"{index} {target}".strip()] = is_right, *(made.origin for made in rewriter.report(model).compiles)
        rewriter.save(model, file)
    print(json.dumps(results))


if __name__ == "__main__":
    os.environ.pop("REWRITER_CACHE_GRAPHS", None)
    with torch.no_grad():
        main(*sys.argv[1:])
