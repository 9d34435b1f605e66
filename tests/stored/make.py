"""Writes the files that the current rewriter stores for a user into a folder: python tests/stored/make.py FOLDER

Each folder here was written by the release that it is named after, and is never written again. It keeps the formats
that were new in that release.
"""

import copy
import json
import sys
import types
from pathlib import Path

import torch
from rewriter.passes import RULES

import rewriter
from rewriter.extend import Operand, Stage

# Compiled under a bare name, so that the files hold no absolute path.
toys = sys.modules["toys"] = types.ModuleType("toys")
exec(compile((Path(__file__).parent.parent / "toys.py").read_text(), "toys.py", "exec"), vars(toys))

(folder := Path(sys.argv[1])).mkdir()
torch.manual_seed(0)
model, x = toys.Stack(), torch.randn(2, 16)
rewriter.export(model, folder / "graph.json", (x,))
rewriter.export(model, folder / "fused.py", (x,))
rewriter.export(model, folder / "lowered.py", (x,), stage="lowered", kernels={"gelu_mlp": "onednn"})
with torch.no_grad():
    expected = rewriter.optimize(model, backend="eager", disable=["cpp_gemm"], kernels={"gelu_mlp": "onednn"})(x)
(folder / "report.json").write_text(json.dumps(rewriter.report(model).to_dict(), indent=1) + "\n")
torch.save({"model": model, "x": x, "expected": expected}, folder / "model.pt")

plain, x = toys.Stack(width=32), torch.randn(40, 32)
lossy = rewriter.optimize(
    copy.deepcopy(plain), backend="eager", disable=["rms_norm"], precision="int8", max_error=0.002
)
with torch.no_grad():
    expected = lossy(x)
rewriter.save(lossy, folder / "int8.rw")
dtypes = {linear.module: linear.dtype for linear in rewriter.report(lossy).precision}
torch.save({"weights": plain.state_dict(), "x": x, "expected": expected, "dtypes": dtypes}, folder / "int8.pt")
rewriter.export(plain, folder / "int8_lowered.py", (x,), stage="lowered", precision="int8", disable=["cpp_int8"])
rule = copy.copy(next(rule for rule in RULES if rule.op.name == "gated_residual"))
rule.stage, rule.own_pattern = Stage.RECOGNIZE, Operand("x")  # on the instance, so that they are pickled
whole = rewriter.optimize(copy.deepcopy(plain), backend="eager", rules=[rule], precision="int8", max_error=0.002)
with torch.no_grad():
    torch.save({"expected": whole(x), "model": whole, "x": x}, folder / "int8_model.pt")
for file in folder.glob("*.json"):
    file.write_text(file.read_text().replace(f"{Path(torch.__file__).parent.parent}/", ""))
