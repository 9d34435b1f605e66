"""The GPU's 8-bit calls: their contracts on fake CUDA tensors, and their arithmetic on the CPU."""

from contextlib import nullcontext

import pytest
import torch
from helpers import error
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from rewriter.ir.kernel import Kernel, TimedKernel, call_with, named, require_suited
from rewriter.ir.refusal import Refusal
from rewriter.lossy.switched import Input, Layer
from rewriter.ops import quantized
from rewriter.ops.quantized import DTYPES, OPS
from rewriter.platforms.gpu import eight_bit, operands


def kernels(precision, fused=False):
    name = {"int8": "int_mm", "fp8": "scaled_mm"}[precision] + ("_fused" if fused else "")
    return [kernel for kernel in eight_bit.kernels(True) if kernel.name == name]


def run(precision, kernels, x, weight, bias):
    functions = [lambda *args, k=k: call_with(k.run, named(k, args)) for k in kernels] or OPS
    return (source := Input(x, precision)).times(Layer(weight, bias, True), source.group(), functions)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_the_operands_are_as_cublaslt_needs_them(monkeypatch, precision):
    def checked(real):
        def call(a, b, *scales, **rest):
            assert a.is_cuda and a.is_contiguous() and b.t().is_contiguous() and a.size(1) % 16 == 0
            assert [(x.shape, x.dtype) for x in scales] in ([], [((154, 1), torch.float32), ((1, 48), torch.float32)])
            seen.append(a.dtype)
            return real(a, b, *scales, **rest)

        return call

    seen = []
    for name in ("int_mm", "scaled_mm"):
        monkeypatch.setattr(eight_bit, name, checked(getattr(eight_bit, name)))
    with FakeTensorMode():
        shapes = (2, 77, 100), (48, 100), (48,)
        result = run(
            precision,
            kernels(precision),
            *(torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes),
        )
    assert (result.shape, result.dtype, seen) == ((154, 48), torch.bfloat16, [DTYPES[precision]])


@pytest.mark.parametrize(
    ("precision", "fused"), [("int8", False), ("fp8", False), pytest.param("int8", True, marks=pytest.mark.slow)]
)
def test_the_arithmetic(monkeypatch, precision, fused):
    def scaled_mm(a, b, rows, columns, bias, dtype, fast):
        return (a.float() @ b.float() * rows * columns + bias).to(dtype)

    monkeypatch.setattr(eight_bit, "scaled_mm", scaled_mm)
    args = [torch.randn(shape) for shape in ((2, 20, 100), (48, 100), (48,))]
    assert error(run(precision, kernels(precision, fused), *args), run(precision, [], *args)) < 2e-3


@pytest.mark.parametrize(
    ("precision", "capability", "columns", "dtype", "reason"),
    [
        ("int8", (7, 5), 64, torch.float16, "capability 8.0"),
        ("int8", (8, 0), 60, torch.float16, "multiple of 8"),
        ("fp8", (8, 6), 64, torch.bfloat16, "capability 8.9"),
        ("fp8", (9, 0), 72, torch.bfloat16, "multiple of 16"),
        ("fp8", (9, 0), 64, torch.float32, "no float32"),
    ],
)
def test_each_limit_is_a_reason(monkeypatch, precision, capability, columns, dtype, reason):
    monkeypatch.setattr(operands, "is_gpu", lambda device: True)
    monkeypatch.setattr(operands, "capability", lambda device: capability)
    kernel, values = kernels(precision)[1], torch.empty(32, 64, dtype=DTYPES[precision])
    with pytest.raises(Refusal, match=reason):
        require_suited(kernel, named(kernel, [values, None, torch.empty(columns, 64), None, None, False, 64, dtype]))


@pytest.mark.parametrize("name", ["scaled_mm", "scaled_mm_fast_accum"])
def test_fp8_gives_fp16_with_no_infinity_and_fast_sums_must_win_a_race(monkeypatch, name):
    def scaled_mm(a, b, rows, columns, bias, dtype, fast):
        asked.append(fast)
        return (a.float() @ b.float() * rows * columns + bias).to(dtype)

    asked, kernel = [], next(x for x in eight_bit.kernels(False) if x.name == name and x.op is OPS[1])
    monkeypatch.setattr(eight_bit, "scaled_mm", scaled_mm)
    args = [torch.full(shape, 40.0).half() for shape in ((20, 64), (16, 64), (16,))]
    assert run("fp8", [kernels("fp8")[0], kernel], *args).eq(65504).all()
    assert asked == [isinstance(kernel, TimedKernel)] == ["fast" in name]

    monkeypatch.setattr(operands, "is_gpu", lambda device: True)
    monkeypatch.setattr(operands, "capability", lambda device: (9, 0))
    given = named(kernel, [args[0].to(DTYPES["fp8"]), None, args[1], None, None, False, 64, torch.float16])
    with nullcontext() if torch.__version__ >= "2.10" else pytest.raises(Refusal, match="no float16"):
        require_suited(kernel, given)


@pytest.mark.parametrize(("precision", "by_kernels"), [("int8", True), ("int8", False), ("fp8", False)])
def test_many_rows_are_never_all_held_in_32_bits(monkeypatch, precision, by_kernels):
    class Largest(TorchDispatchMode):
        numbers = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            self.numbers = max(self.numbers, result.numel() if result.element_size() == 4 else 0)
            return result

    functions = kernels(precision) if by_kernels else [Kernel("plain", op, op.plain) for op in OPS]
    args = [torch.randn(shape).bfloat16() for shape in ((3, 333, 64), (96, 64), (96,))]
    whole = run(precision, functions, *args)
    monkeypatch.setattr(quantized, "_MOST_AT_ONCE", 10_000)
    with Largest() as largest:
        sliced = run(precision, functions, *args)
    assert error(sliced, whole) < 1e-3 and 5000 < largest.numbers <= 10_100
