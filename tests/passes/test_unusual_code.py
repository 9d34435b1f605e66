"""Code that holds no match, or an awkward one, must come through the passes unharmed."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy, rewrite

import rewriter


def inner_autocast(x):
    with torch.autocast("cpu"):
        y = F.linear(x, x)
    return F.linear((y.float() + 1000) - 1000, x)


def reshaped_in_place(x):
    mean, alias = x.mean(-1), x[:]
    mean.unsqueeze_(-1), alias.unsqueeze_(0)
    total = (x - mean).sum(-1)
    return total + torch.ones_like(total), x * 2


def selected_by_data(x):
    y = x[:, x[0] > 0]
    return y[:, 1:] * y[:, 1:].sin() + y[:, :-1] * y[:, 1:].cos()


def spectrum(x):
    z = torch.complex(x, x)
    return torch.view_as_real(torch.cat([z, z.conj()])), torch.view_as_real(torch.cat([x, z]))


def unused_batch_norm(x):
    mean = x.new_zeros(8)
    F.batch_norm(x, mean, x.new_ones(8), training=True)
    return mean


def view_of_a_sum(x):
    return (1 + x.chunk(2, -1)[0]).view_as(x[:4].flatten())


@pytest.mark.parametrize(
    "function", [inner_autocast, reshaped_in_place, selected_by_data, spectrum, unused_batch_norm, view_of_a_sum]
)
def test_results_are_kept(function):
    assert not rewrite(function, torch.randn(8, 8), backend="aot_eager").counts


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("block", [("cpu", None, True), ("cpu", None, False), ("cuda", torch.float32, True)])
def test_matches_inside_the_regions_own_autocast(block):
    def function(x, w):
        with torch.autocast(*block):
            y = F.linear(F.gelu(F.linear(x, w), approximate="tanh"), w)
            return x + y * w[0], F.scaled_dot_product_attention(x, x, x)

    report = rewrite(function, torch.randn(1, 2, 40, 16), torch.randn(16, 16))
    assert report.counts == {"gelu_mlp": 1, "gated_residual": 1, "attention": 1}


def test_what_must_stay_out_of_the_callers_autocast_does():
    def function(x, w):
        with torch.autocast("cpu", enabled=False):
            y = F.linear(F.gelu(F.linear(x, w), approximate="tanh"), w)
            return x + y * w[0]

    model, x, w = rewriter.optimize(Function(function), backend="eager", check=False), *torch.randn(2, 16, 16).clone()
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x, w), function(x, w), atol=1e-4, rtol=1e-5)
    report = rewriter.report(model)
    assert (report.counts, [miss.op for miss in report.near_misses]) == ({"gated_residual": 1}, ["gelu_mlp"])


def test_sites_on_tensors_whose_length_comes_from_the_data():
    def expert(x, w, gate):
        x = x[x[:, 0] > 0]
        y = F.layer_norm(x, [16]) * (1 + gate) + gate
        y = F.linear(F.gelu(F.linear(y, w), approximate="tanh"), w)
        y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)
        y = y * x.cos() + torch.cat([-y[:, 8:], y[:, :8]], -1) * x.sin()
        return x + (F.silu(y) * x).tanh() * gate

    def with_no_rows(model):
        assert model(-given[0].abs(), *given[1:]).shape == (0, 16)

    given = torch.randn(12, 16), torch.randn(16, 16), torch.randn(1, 16)
    report = rewrite(expert, *given, after=with_no_rows)
    assert set(report.counts) == {"modulated_norm", "gelu_mlp", "rms_norm", "swiglu", "rope", "gated_residual"}


def test_an_epsilon_from_the_data():
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + x.abs().max().item())

    assert "rms_norm" not in rewrite(norm, torch.randn(4, 8), strict=False).counts


def test_looking_for_a_match_pins_no_length():
    def smooth(x):
        ends = x.clone()
        ends[:, 0], ends[:, -1] = x[:, 1], x[:, 2]
        return x[:, 1:] * x[:1, :1] + x[:, :-1] * x[1:, :1], ends

    spy = Spy()
    model = rewriter.optimize(Function(smooth), backend=spy, strict=True)
    for x in (torch.randn(2, length) for length in (7, 9, 12)):
        torch.testing.assert_close(model(x), smooth(x))
    assert len(spy.graphs) == 1
