"""A report counts what runs now, and tells of every site that is not rewritten."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import Function
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
from toys import COUNTS, Block, Stack

import rewriter
from rewriter._torch.dispatch import MODES_CAN_HIDE

pytestmark = pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
sees_python = pytest.mark.skipif(not MODES_CAN_HIDE, reason="this torch lets only the graphs of a region be recorded")
X = torch.linspace(-1, 2, 128).view(2, 4, 16)


def missed(report):
    return Counter(miss.op for miss in report.near_misses)


def words(report):
    return " ".join(report.to_text(verbose=True).split())


def cut(x):
    torch._dynamo.graph_break()
    return x


def attention(x):
    heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


def written_attention(x):
    heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
    return ((heads @ heads.mT * 0.3).softmax(-1) @ heads).transpose(1, 2).flatten(2)


def rope(x):
    return x * x.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * x.sin()


def modulated(x):
    return (F.layer_norm(x.float(), [16]) * (1 + x[:, :1].cos()) + x[:, :1].sin()).type_as(x)


def mlp(x):
    weight = x[0].repeat(4, 1)
    return F.linear(F.gelu(F.linear(x, weight), approximate="tanh"), weight)


def every_op(x):
    return mlp(modulated(rope(written_attention(attention(F.rms_norm(x, [16]))))))


EVERY_OP = {"rms_norm": 1, "attention": 2, "rope": 1, "modulated_norm": 1, "gelu_mlp": 1}


class Cut(Block):
    def forward(self, x):
        return x + self.mlp[2](cut(self.mlp[1](self.mlp[0](self.norm(x)))))


def test_a_site_that_a_break_cuts_is_a_near_miss_in_each_block_and_in_a_file(tmp_path):
    plain = Stack(block=Cut)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager")
    assert_close(model(X), plain(X))
    first = rewriter.report(model)
    assert first.counts == {"rms_norm": 4}
    assert [(x.op, x.module) for x in first.near_misses] == [("gelu_mlp", f"blocks.{i}") for i in range(3)]
    assert all("graph break" in x.reason and x.source.startswith(__file__) for x in first.near_misses)
    assert_close(model(X), plain(X))
    assert (rewriter.report(model).near_misses, rewriter.report(model).compiles) == (first.near_misses, first.compiles)
    rewriter.save(model, tmp_path / "file")
    assert rewriter.report(rewriter.load(plain, tmp_path / "file")).near_misses == first.near_misses


def test_a_site_that_a_piece_has_told_of_is_told_once():
    def function(x):
        normed = cut(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)) * x[0, 0]
        return attention(cut(normed))

    report = rewriter.find_matches(Function(function), (X,))
    assert (report.counts, report.near_misses) == ({"rms_norm": 1, "attention": 1}, [])


def test_a_cut_under_autocast():
    with torch.autocast("cpu"):
        assert missed(rewriter.find_matches(Cut(), (X,))) == {"gelu_mlp": 1}


@sees_python
@pytest.mark.parametrize(
    ("device", "dtype", "mode"),
    [
        ("cpu", torch.float32, torch.no_grad),
        ("meta", torch.bfloat16, torch.no_grad),
        ("cpu", torch.half, torch.inference_mode),
    ],
)
def test_sites_in_a_function_that_dynamo_leaves_alone(device, dtype, mode):
    untraced = torch.compiler.disable(every_op)
    model = Function(lambda x: untraced(F.rms_norm(x, [16])))
    with mode():
        report = rewriter.find_matches(model, (X.to(device, dtype),))
    assert (report.counts, missed(report)) == ({"rms_norm": 1}, EVERY_OP)
    assert "Nothing was missed" not in str(report) and not dispatch_modes()


@sees_python
def test_a_site_that_begins_in_a_piece_and_ends_in_python():
    block = Block()
    down = torch.compiler.disable(lambda x: block.mlp[2](x))
    report = rewriter.find_matches(Function(lambda x: down(block.mlp[1](block.mlp[0](x)))), (X,))
    assert (report.counts, missed(report)) == ({}, {"gelu_mlp": 1})


@sees_python
def test_sites_in_a_loop_with_a_break():
    def function(x):
        for _ in range(2):
            x = F.rms_norm(x, [16])
            torch._dynamo.graph_break()
        return x

    report = rewriter.find_matches(Function(function), (X,))
    assert report.counts + missed(report) == {"rms_norm": 2}


@sees_python
def test_sites_in_a_region_that_cannot_be_captured():
    def function(x):
        x = F.rms_norm(x, [16])
        for _ in range(600):
            x = x.contiguous()
        return x

    report = rewriter.find_matches(Function(function), (X,))
    assert report.as_written == [""] and missed(report) == {"rms_norm": 1}
    assert "cannot be captured" in report.near_misses[0].reason


@sees_python
def test_a_recorded_call_that_raises_leaves_no_mode_on_and_is_recorded_again():
    model = rewriter.optimize(Cut(), backend="eager")
    with model.mlp[2].register_forward_pre_hook(lambda *_: cut(1) / 0), pytest.raises(ZeroDivisionError):
        model(X)
    assert not dispatch_modes()
    model(X)
    assert missed(rewriter.report(model)) == {"gelu_mlp": 1}


def rope_by_sample(x, grids, table):
    """Each sample is turned up to its own length, in float64."""
    rows = []
    for i, (height, width) in enumerate(grids.tolist()):
        length = height * width
        pairs = torch.view_as_complex(x[i, :length].to(torch.float64).reshape(length, 2, -1, 2))
        parts = table[:height].view(height, 1, -1).expand(height, width, -1)
        turned = torch.view_as_real(pairs * parts.reshape(length, 1, -1)).flatten(2)
        rows.append(torch.cat([turned, x[i, length:]]))
    return torch.stack(rows).float()


def test_lengths_from_the_data():
    given = X[:1].unflatten(-1, (2, 8)), torch.tensor([[1, 3]]), torch.randn(4, 4, dtype=torch.cdouble)
    model = rewriter.optimize(Function(rope_by_sample), backend="eager")
    assert_close(model(*given), rope_by_sample(*given))
    assert rewriter.report(model).counts + missed(rewriter.report(model)) == {"rope": 1}


def test_sizes_that_only_the_data_can_compare():
    def function(x, lengths, table):
        (length,) = lengths.tolist()
        y, angles = x[:, :length], table[:length]
        turned = y * angles.cos() + torch.cat([-y[..., 8:], y[..., :8]], -1) * angles.sin()
        return x.sin()[:, :length] + table[0] * turned

    given = X, torch.tensor([3]), torch.randn(9, 16)
    model = rewriter.optimize(Function(function), backend="eager", check=False)
    assert_close(model(*given), function(*given))
    report = rewriter.report(model)
    assert report.counts + missed(report) == {"rope": 1, "gated_residual": 1}
    assert all("depends on the data" in x.reason or "graph break" in x.reason for x in report.near_misses)


class Inline(Stack):
    def __init__(self):
        super().__init__(2)
        self.up, self.act, self.down = nn.Linear(16, 32), nn.GELU("tanh"), nn.Linear(32, 16)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        x = self.final(x) * (1 + x[:, :1].cos()) + x[:, :1].sin()
        return every_op(self.down(self.act(self.up(x))))


@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float32), ("meta", torch.bfloat16)])
def test_sites_in_the_roots_code_and_across_its_small_regions(device, dtype):
    report = rewriter.find_matches(Inline().to(device, dtype), (X.to(device, dtype),), platform="ascend")
    assert report.counts == {"rms_norm": 3, "gelu_mlp": 2}
    assert missed(report) == {**EVERY_OP, "modulated_norm": 2, "gelu_mlp": 2}
    assert all(x.source.startswith(__file__) for x in report.near_misses) and "change it" not in words(report)


class Attending(Block):
    attend = staticmethod(attention)

    def forward(self, x, is_on=True):
        return self.attend(x) if is_on else super().forward(x)


def test_the_counts_follow_a_switch_of_attention_and_back():
    model = rewriter.optimize(Stack(2, Attending), backend="eager")
    for attend, count, misses in [
        (attention, 2, 0),
        (written_attention, 2, 0),
        (lambda x: cut(x @ x.mT).softmax(-1) @ x, 0, 2),
        (torch.sin, 0, 0),
        (attention, 2, 0),
    ]:
        for block in model.blocks:
            block.attend = attend
        model(X)
        report = rewriter.report(model)
        assert (report.counts["attention"], len(report.near_misses)) == (count, misses)


def test_a_site_that_is_skipped_in_some_steps_counts_until_it_stops_coming_back():
    block, counts = rewriter.optimize(Attending(), backend="eager"), []
    for is_skipped in (0, 1, 0, 1, 0, 1, 0, 1, 1):
        block.attend = torch.sin if is_skipped else attention
        block(X)
        counts.append(rewriter.report(block).counts["attention"])
    assert counts == [1, 0, 1, 0, 1, 1, 1, 1, 0]


class Twice(Stack):
    def forward(self, x):
        return self.blocks[1](self.blocks[0](self.blocks[0](x), False))


def test_a_block_that_takes_two_branches_in_one_call_counts_both(tmp_path):
    model, counts = (
        rewriter.optimize(Twice(2, Attending), backend="eager"),
        {"attention": 2, "rms_norm": 1, "gelu_mlp": 1},
    )
    for _ in range(2):
        model(X)
        assert rewriter.report(model).counts == counts
    rewriter.save(model, tmp_path / "file")
    (loaded := rewriter.load(Twice(2, Attending), tmp_path / "file"))(X)
    assert rewriter.report(loaded).counts == counts


def test_nothing_counts_while_torch_compile_runs_the_original():
    model = rewriter.optimize(Stack(), backend="eager")
    model(X)
    torch.compile(model, backend="eager")(X)
    assert not rewriter.report(model).counts
    model(X)
    assert rewriter.report(model).counts == COUNTS


def test_only_a_site_with_a_kernel_runs_fused():
    text = words(rewriter.find_matches(Stack(), (X,), platform="ascend", disable=["npu_gelu"]))
    fused, plain = text.partition("Runs fused")[2].split("Runs in its plain form")
    assert "rms_norm" in fused and "gelu_mlp" not in fused and "plain" not in fused and "gelu_mlp" in plain


def test_a_linear_that_is_shared_with_attention_is_no_adapter():
    def block(x, up, down):
        return F.linear(torch.cat([x, F.gelu(F.linear(x, up), approximate="tanh")], -1), down)

    report = rewriter.find_matches(Function(block), (X, torch.randn(16, 16), torch.randn(16, 32)))
    assert "a linear stays outside" in words(report) and "adapter" not in words(report)


def test_advice_to_change_a_line_is_only_for_the_users_own_likely_mistake():
    def report_of(file, activation):
        code = f"lambda x, w: F.linear({activation.replace('_', 'F.linear(x, w)')}, w)"
        return rewriter.find_matches(Function(eval(compile(code, file, "eval"))), (X, torch.randn(16, 16)))

    quick, library = "(y := _) * (1.702 * y).sigmoid()", "/env/site-packages/library/mlp.py"
    reports = [report_of(*case) for case in [("own.py", quick), (library, quick), ("own.py", "F.gelu(_)")]]
    assert [(missed(x), "What to do" in words(x)) for x in reports] == [
        ({"gelu_mlp": 1}, x) for x in (True, False, False)
    ]
