"""Compiled code that outlives its process, and strengths that change."""

import copy
import sys

import torch
from machine import BACKEND, in_a_new_process, only_a2
from simulator import waits
from torch.testing import assert_close
from toys import Block, Stack

import rewriter

pytestmark = only_a2
SERVER = """
import copy, os, sys, torch, torch_npu, rewriter
sys.path[:] = {path!r}
import qwen
from machine import launched_by, on_npu

os.environ.update(REWRITER_CACHE_DIR={cache!r})
plain = torch.nn.Module.to(qwen.tiny("base", torch.bfloat16, blocks=1), "npu")
inputs, file = on_npu(qwen.inputs("base", torch.bfloat16, grid=(4, 6), text={text})), {file!r}
starts = [lambda x: rewriter.optimize(x, strict=True), lambda x: rewriter.load(x, file, strict=True)]
for start in starts[: 1 + os.path.exists(file)]:
    model = start(copy.deepcopy(plain))
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs), plain(**inputs), atol=0.1, rtol=0.1)
        count = launched_by(model, **inputs).total()
    report = rewriter.report(model)
    print("served:", *{{x.origin for x in report.compiles}}, report.backend, count)
rewriter.save(model, file)
"""


def test_a_new_process_serves_from_the_cache_and_from_a_file(tmp_path):
    places = {"path": sys.path, "cache": str(tmp_path / "cache"), "file": str(tmp_path / "file")}
    printed = "".join(in_a_new_process(tmp_path, SERVER.format(text=text, **places)) for text in (7, 9))
    first, *later = (line.split()[1:] for line in printed.splitlines() if line.startswith("served:"))
    assert first[:2] == ["compiled", BACKEND]
    assert later == [[origin, BACKEND, first[2]] for origin in ("cache", "file")]


class Scaled(Block):
    strength = 1.0

    def forward(self, x):
        return x + super().forward(x) * self.strength


def test_a_strength_costs_one_further_compile_and_no_wait():
    plain, x = Stack(2, Scaled).to("npu"), torch.randn(2, 3, 16).to("npu")
    model = rewriter.optimize(copy.deepcopy(plain), strict=True)
    for strength in (1.0, 0.5, 0.25, 0.7):
        for block in (*plain.blocks, *model.blocks):
            block.strength = strength
        assert_close(model(x).cpu(), plain(x).cpu())
    waits.clear()
    model(x)
    compiles = sum(x.module.startswith("blocks") for x in rewriter.report(model).compiles)
    assert not waits and compiles == 2
