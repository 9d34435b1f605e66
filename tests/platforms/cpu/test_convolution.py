import pytest
import torch
import torch.nn.functional as F
from helpers import rewrite
from torch.utils.flop_counter import FlopCounterMode

import rewriter
from rewriter.ir.nodes import defaults
from rewriter.platforms.cpu.convolution import KERNELS


@pytest.fixture
def without_onednn(monkeypatch, measured):
    monkeypatch.setattr("rewriter.platforms.cpu.convolution.onednn_takes", lambda dtype: dtype == torch.float32)
    measured(plain=1, fp32_conv=0.1)


def operands(rank=2, dtype=torch.bfloat16):
    return [torch.randn(shape).to(dtype) for shape in ((2, 4, *[7] * rank), (4, 4, *[3] * rank), (4,))]


def tuned(function, *args, **options):
    """The RMSNorm keeps the region in the report where the convolution stays plain."""
    return rewrite(lambda *args: F.rms_norm(y := function(*args), y.shape[-1:]), *args, **options).tuned


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "rank", "geometry"),
    [
        ("conv1d", 1, {"stride": 2, "padding": 1}),
        ("conv2d", 2, {"padding": "same", "dilation": 2}),
        ("conv3d", 3, {"stride": (1, 2, 2)}),
        ("conv_transpose2d", 2, {"stride": 2, "output_padding": 1}),
    ],
)
def test_a_convolution_that_onednn_lacks_runs_in_fp32(without_onednn, name, rank, geometry, dtype):
    (site,) = tuned(lambda x, w, b: getattr(F, name)(x, w, b, **geometry), *operands(rank, dtype))
    assert (site.op, site.kernel) == (name, "fp32_conv")


def test_a_lone_convolution_keeps_its_layout(without_onednn):
    model, x = torch.nn.Conv2d(4, 8, 3, groups=2, bias=False).bfloat16(), operands()[0]
    expected = model(x := x.contiguous(memory_format=torch.channels_last))
    actual = rewriter.optimize(model, strict=True, check=False)(x)
    assert [site.kernel for site in rewriter.report(model).tuned] == ["fp32_conv"]
    torch.testing.assert_close(actual, expected, check_stride=True, atol=0.02, rtol=0.02)


def test_fp32_is_no_site(without_onednn):
    assert tuned(F.conv2d, *operands(dtype=torch.float32)) == []


def test_autocast_is_declined(without_onednn):
    with torch.autocast("cpu", torch.bfloat16):
        (site,) = tuned(F.conv2d, *operands())
    assert (site.kernel, "autocast" in site.declined["fp32_conv"]) == ("plain", True)


def test_where_onednn_has_the_dtype_it_has_to_be_asked_for(monkeypatch, without_onednn):
    monkeypatch.setattr("rewriter.platforms.cpu.convolution.onednn_takes", lambda dtype: True)
    (site,) = tuned(F.conv2d, *operands())
    assert (site.kernel, "oneDNN has bfloat16" in site.declined["fp32_conv"]) == ("plain", True)
    assert tuned(F.conv2d, *operands(), kernels={"conv2d": "fp32_conv"})[0].kernel == "fp32_conv"


def test_a_graph_whose_sites_are_all_declined_is_not_timed(monkeypatch, tmp_path):
    monkeypatch.setattr("rewriter.platforms.cpu.convolution.onednn_takes", lambda dtype: True)
    monkeypatch.setattr("rewriter.compiler.trials.LEAST_ELEMENTS", 0)
    monkeypatch.setattr("rewriter.compiler.trials.step_through", lambda *_: pytest.fail("the graph was timed"))
    monkeypatch.setenv("REWRITER_CACHE_DIR", str(tmp_path))
    (site,) = tuned(F.conv2d, *operands())
    assert "oneDNN has bfloat16" in site.declined["fp32_conv"]


def test_another_size_costs_no_compile(without_onednn):
    model = rewriter.optimize(torch.nn.Conv2d(64, 2, 1).half(), backend="eager", strict=True)
    for batch, side in (2, 4), (2, 32), (16, 4):  # on both sides of PyTorch's limits for an fp32 convolution
        model(torch.randn(batch, 64, side, side + 1).half())
    report = rewriter.report(model)
    assert ([site.kernel for site in report.tuned], len(report.compiles)) == (["fp32_conv"], 1)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: str(kernel.target))
def test_the_cost_is_the_one_that_pytorch_counts(kernel):
    rank = int(kernel.op_name[-2])
    x, weight, _ = operands(rank, torch.float32)
    arguments = {"input": x, "weight": weight, "stride": [2] * rank}
    with FlopCounterMode(display=False) as counter:
        kernel.target(**arguments)
    assert kernel.op.flops(**defaults(kernel.target) | arguments) == counter.get_total_flops() > 0
