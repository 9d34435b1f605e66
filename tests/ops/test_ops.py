"""Each op's samples and cost, and the CPU's kernels on those samples."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from rewriter import ops
from rewriter._torch.operators import cpu_has_vnni
from rewriter.cli import doctor
from rewriter.ops import fused
from rewriter.ops.samples import Draw
from rewriter.platforms.cpu import CPU, amx, toolchain

SIZE = 2, 40, 2, 16
OPS = [getattr(module, name) for module in (ops, fused) for name in module.__all__]


def direct_calls(op):
    samples = op.samples(Draw(SIZE, torch.float32, torch.device("cpu")))
    return [dict(zip(op.parameters, sample.arguments, strict=True)) for sample in samples if not sample.function]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_op_has_a_cost_which_is_exact_for_matmuls(op):
    for arguments in direct_calls(op) or [{"gate": torch.ones(4), "up": torch.ones(4), "activation": "silu"}]:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            op.plain(**arguments)
        if op in (ops.linear, ops.gelu_mlp, ops.attention):
            assert op.flops(**arguments) == counter.get_total_flops()
        else:
            assert op.flops(**arguments) > 0


@pytest.mark.skipif(toolchain.instruction_set() is None, reason="needs an x86-64 CPU with AVX2")
def test_every_cpu_kernel_is_right_on_its_ops_samples(monkeypatch):
    monkeypatch.setattr(doctor, "SIZES", [SIZE])
    diagnosis = doctor.examine("cpu", check=True)
    right = [check for check in diagnosis.checks["cpu on cpu"] if check.verdict == "ok"]
    has = {"onednn_int8": cpu_has_vnni(), "amx": amx.capability().available}
    kernels = [k for k in CPU().kernels(None) if all(x for name, x in has.items() if k.name.startswith(name))]
    assert diagnosis.ok
    assert {(check.op, check.kernel) for check in right} == {(k.op_name, k.name) for k in kernels}
    assert all(check.gflops > 0 for check in right)
