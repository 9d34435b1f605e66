"""Where torch_npu differs from what a tracer assumes: fixed sizes, strides and dtypes."""

import threading

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from helpers import Function, assert_within_policy
from machine import compiles, launched_by, on_npu, only_a2
from torch.nn.functional import scaled_dot_product_attention as sdpa

import rewriter

pytestmark = only_a2


def swapped(x):
    return x.transpose(1, 2)


def additive(x):
    q = swapped(x)
    return sdpa(q, q, q, q[:, :, :, 0, None].mT).view(x.size(0), -1)  # a view that only the device's strides allow


def written_out(x):
    q = swapped(x)
    return (q @ q.mT * 0.3 + q[..., :1].mT).softmax(-1) @ q


def writes_to_a_copy(x):
    y = swapped(x) + 1
    return swapped(y).contiguous().mul_(2), y  # PyTorch expects no copy here, and the device makes one


def writes_after_an_undone_copy(x):
    y = swapped(sdpa(*[swapped(x)] * 3))
    return y.flatten(2).mul_(2), y


FUNCTIONS = {
    "attention": lambda x: swapped(sdpa(*[swapped(x)] * 3)).flatten(2),
    "attention that no kernel takes": additive,
    "attention of rank 3": lambda x: sdpa(*[swapped(x)[0]] * 3),
    "attention with one key head": lambda x: sdpa(swapped(x), *[swapped(x)[:, :1]] * 2, enable_gqa=True),
    "written out, and no kernel takes it": written_out,
    "elementwise": lambda x: swapped(F.silu(swapped(x))).reshape(x.size(0), -1),
    "the vendor's norm": lambda x: torch_npu.npu_rms_norm(swapped(x), x[0, 0, 0])[0],
    "group norm": lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1).flatten(1),
    "one_hot": lambda x: F.one_hot(x.argmax(-1), 8).float(),
    "nearest upsampling": lambda x: F.interpolate(x.permute(0, 2, 1, 3), scale_factor=1.5),
    "bilinear upsampling": lambda x: F.interpolate(x, (x.size(1), 4), mode="bilinear", align_corners=True),
    "a write to a copy": writes_to_a_copy,
    "gated attention": lambda x: swapped(sdpa(*[swapped(x)] * 3)) * x,
}
MAY_LAUNCH_MORE = {
    "a write after an undone copy": writes_after_an_undone_copy,
    "fill_diagonal_": lambda x: (x[0, 0, :2, :2] + 1).fill_diagonal_(0),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1, :1]),
}


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("name", FUNCTIONS | MAY_LAUNCH_MORE)
def test_one_compile_serves_every_length_and_launches_no_more_than_eager(name, backend):
    function = (FUNCTIONS | MAY_LAUNCH_MORE)[name]
    model, before = rewriter.optimize(Function(function), backend=backend, strict=True), compiles()
    for tokens in (5, 7):
        x = on_npu(torch.randn(2, tokens, 3, 8))
        assert_within_policy(model(x), function(x))
    assert compiles() == before + 1
    assert name in MAY_LAUNCH_MORE or launched_by(model, x).total() <= launched_by(function, x).total()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_region_that_falls_back_is_right_at_every_length(mode):
    def failing_backend(graph, example_inputs):
        raise ValueError("no")

    model = rewriter.optimize(Function(additive), backend=failing_backend)
    with mode(), pytest.warns(rewriter.RewriteWarning, match="compiling failed"):
        for x in on_npu([torch.randn(2, tokens, 3, 8) for tokens in (5, 7)]):
            assert torch.equal(model(x).cpu(), additive(x).cpu())


def test_other_compiles_are_left_alone_even_meanwhile():
    def graphs_of_torch_compile():
        graphs = []
        torch._dynamo.reset_code(additive.__code__)
        compiled = torch.compile(additive, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
        for tokens in (5, 7):
            compiled(on_npu(torch.randn(2, tokens, 3, 8)))
        seen.append(len(graphs))

    def waiting_backend(graph, example_inputs):
        def run(*inputs):
            (thread := threading.Thread(target=graphs_of_torch_compile)).start()
            thread.join()
            return graph(*inputs)

        return run

    seen = []
    graphs_of_torch_compile()
    rewriter.optimize(Function(additive), backend=waiting_backend, strict=True)(on_npu(torch.randn(2, 5, 3, 8)))
    graphs_of_torch_compile()
    assert seen == [2, 2, 2]  # torch_npu's SDPA fixes the length
    assert not torch.ops.aten.scaled_dot_product_attention.default.py_kernels


def test_results_that_were_apart_stay_apart():
    def twice(x):
        y = x + 1
        return [swapped(swapped(y).contiguous()).reshape(2, -1)[None] for _ in range(2)]

    first, second = rewriter.optimize(Function(twice), strict=True)(on_npu(torch.randn(2, 5, 3, 8)))
    assert first.data_ptr() != second.data_ptr()
