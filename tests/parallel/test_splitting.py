"""The pass that splits tokens, with one process as all ranks. The check is off, since it would hide a wrong split."""

import copy
import json

import pytest
import qwen
import torch
import torch.nn.functional as F
from blocks import WIDTH, Block, Model, tokens
from helpers import error
from ranks import emulated, imagined
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

import rewriter
from rewriter.cli import app
from rewriter.extend import Pass, Stage


def split(model, *calls, ranks=3, **options):
    """Each call is a tuple of arguments, or a dict."""
    original = copy.deepcopy(model)
    rewriter.optimize(model, **{"backend": "eager", "check": False, "parallel": imagined(ranks)} | options)
    for call in calls:
        args, kwargs = ((), call) if isinstance(call, dict) else (call, {})
        results = emulated(model, *args, **kwargs), original(*args, **kwargs)
        for ours, theirs in zip(*map(tree_leaves, results), strict=True):
            assert ours.shape == theirs.shape
            assert error(ours, theirs) < 1e-5
    return rewriter.report(model)


def in_one_block(report, records):
    return [x.op for x in records if x.module.startswith(report.split[0])]


def compiles(report):
    return len([x for x in report.compiles if x.module in report.split])


@pytest.mark.parametrize(
    ("variant", "heads", "collectives"),
    [("edit", 3, ["all_to_all"] * 4), pytest.param("base", 2, ["all_gather"] * 2, marks=pytest.mark.slow)],
)
def test_qwen_image_keeps_every_site_at_any_length(variant, heads, collectives):
    calls = [qwen.inputs(variant, valid=[3, 9]), qwen.inputs(variant, grid=(1, 2), text=2, valid=[2, 1])]
    report = split(qwen.tiny(variant, heads=heads), *calls)
    assert (report.counts, report.mixers, compiles(report)) == (qwen.counts(), [], 1)
    assert in_one_block(report, report.collectives) == collectives


def mask(*shape):
    return (torch.rand(shape) > 0.4).index_fill(-1, torch.tensor(0), True)


@pytest.mark.parametrize(
    ("options", "rest", "collectives"),
    [
        ({"heads": 6, "key_heads": 3}, lambda n: (), ["all_to_all"] * 4),
        ({"heads": 6, "key_heads": 2}, lambda n: (), ["all_gather"] * 2),
        ({"heads": 3, "causal": True}, lambda n: (), ["all_to_all"] * 4),
        ({"heads": 2, "causal": True}, lambda n: (), ["all_gather"] * 2),
        ({"heads": 3}, lambda n: (None, mask(n, n)), ["all_to_all"] * 4),
        ({"heads": 3}, lambda n: (None, mask(2, 3, n, n)), ["all_gather"] * 2),
        ({"heads": 3}, lambda n: (tokens(5, seed=1), mask(2, 1, n, 5)), []),
    ],
    ids=["grouped", "few key heads", "causal", "causal, odd heads", "full mask", "mask by head", "cross"],
)
def test_attention_of_every_kind(options, rest, collectives):
    report = split(Model(depth=2, **options), *((tokens(n), *rest(n)) for n in (11, 2, 12)))
    assert (in_one_block(report, report.collectives), report.mixers, compiles(report)) == (collectives, [], 1)


def written_between_reads(block, x):
    y = x * 2
    before = y + x
    y[:, 0] = 5
    return before + y * x


def written_in_a_stream(block, x):
    y = block.q(x).transpose(1, 2)
    y[:, :, 3:] = y[:, :, 3:].sin()
    return y.transpose(1, 2)


MIXING = {
    "conv1d": lambda block, x: block.conv(x.transpose(1, 2)).transpose(1, 2),
    "mean": lambda block, x: x - x.mean(1, keepdim=True),
    "cumsum": lambda block, x: x.cumsum(1),
    "softmax": lambda block, x: x.softmax(-2),
    "flip": lambda block, x: x + x.flip(1),
    "matmul": lambda block, x: x @ (x.mT @ x) / 99,
    "layer_norm": lambda block, x: F.layer_norm(x.mT, x.shape[1:2]).mT,
    "select": lambda block, x: x * x[:, 0][:, None],
    "index": lambda block, x: x[:, torch.arange(x.size(1)) // 2],
    "pad": lambda block, x: F.pad(x, (0, 0, 1, 0))[:, :-1],
}
APART = {
    "positions": lambda block, x: x + torch.arange(x.size(1))[:, None] / x.size(1),
    "channels": lambda block, x: x.cumsum(-1).softmax(2) + x.mean(-1, keepdim=True) + x.flip(0),
    "halves": lambda block, x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "streams": lambda block, x: torch.cat([x[:, :3] * 2, x[:, 3:].sin()], 1),
    "tokens first": lambda block, x: block.q(x.transpose(0, 1).contiguous()).view(-1, 2, WIDTH).transpose(0, 1),
    "written stream": written_in_a_stream,
    "lookup": lambda block, x: x * block.q.weight[(x[..., 0] > 0).long()],
}


@pytest.mark.parametrize(
    "name", [*list(MIXING)[:3], *(pytest.param(x, marks=pytest.mark.slow) for x in list(MIXING)[3:])]
)
def test_what_mixes_tokens_gets_whole_tensors_and_is_named(name):
    report = split(Model(depth=2, heads=3, mix=MIXING[name]), (tokens(),))
    line = f"{__file__}:{MIXING[name].__code__.co_firstlineno}"
    assert (name, line) in [(x.op, x.source) for x in report.mixers] or name == "conv1d"
    assert name in in_one_block(report, report.mixers)
    assert "all_gather" in in_one_block(report, report.collectives)


@pytest.mark.parametrize("name", APART)
def test_what_leaves_tokens_apart_costs_no_gather(name):
    report = split(Model(depth=2, heads=3, mix=APART[name]), (tokens(),), (tokens(13),))
    assert (in_one_block(report, report.collectives), report.mixers) == (["all_to_all"] * 4, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "mix",
    [
        lambda block, x: x - torch.cat([x[:, :1], x[:, :-1]], 1),
        lambda block, x: x + torch.cat([x[:, -2:], x[:, :-2]], 1),
        lambda block, x: block.q(x.flatten(0, 1)).view(x.shape),
        lambda block, x: x * (x @ x.mT).diagonal(0, 1, 2)[..., None] / 99,
        written_between_reads,
        lambda block, x: x * torch.cat(x.split([4, x.size(1) - 4], 1)[::-1], 1),
    ],
    ids=["shift", "rotation", "with the batch", "two axes", "write", "swapped streams"],
)
def test_hard_cases_are_right(mix):
    assert len(split(Model(depth=2, heads=3, mix=mix), (tokens(),), (tokens(17),)).split) == 2


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return super().forward(x) * self.calls.add_(1)


class WithoutAttention(Block):
    def forward(self, x):
        return x + self.mlp(x)


class Broken(Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.parametrize(
    ("block", "reason"), [(Counting, "writes to"), (WithoutAttention, "no attention"), (Broken, "graph break cuts")]
)
def test_a_block_that_runs_whole_says_why(block, reason):
    with pytest.warns(rewriter.RewriteWarning):
        report = split(Model(block, depth=2), (tokens(),))
    assert report.split == []
    assert [x.module for x in report.fallbacks if reason in x.reason] == ["blocks.0", "blocks.1"]


def test_a_wrong_split_fails_the_check_against_the_original():
    def with_local_keys(unit):
        for node in unit.graph.find_nodes(op="call_function", target=torch.ops.rewriter.gather.default):
            if next(iter(node.users)).op != "output":
                node.replace_all_uses_with(node.args[0])

    with pytest.warns(rewriter.RewriteWarning, match="the pass local_keys is left out"):
        report = split(
            Model(depth=2), (tokens(),), check=True, passes=[Pass("local_keys", Stage.FUSE, with_local_keys)]
        )
    assert len(report.split) == 2


@pytest.mark.slow
def test_lora_is_split_with_its_layer():
    peft = pytest.importorskip("peft")
    model = qwen.tiny(heads=3)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_out.0", "net.2"], init_lora_weights=False))
    report = split(model, qwen.inputs())
    assert (len(report.split), report.mixers, report.counts["gelu_mlp"]) == (2, [], 4)


def test_without_a_process_group_it_says_how_to_launch():
    with pytest.raises(rewriter.RewriteError, match="torchrun"):
        rewriter.optimize(model := Model(), parallel=True)
    assert "forward" not in vars(model.blocks[0])
    with pytest.raises(TypeError, match="ProcessGroup"):
        rewriter.optimize(model, parallel=2)
    with pytest.raises(ValueError, match="for previews"):
        rewriter.verify(model, (tokens(),), ranks=2)


def test_a_preview_shows_the_collectives_and_their_bytes(tmp_path):
    (file := tmp_path / "model.py").write_text(
        "import blocks\nmodel = blocks.Model(heads=4, mix=lambda block, x: x.cumsum(1))\n"
        "example_inputs = (blocks.tokens(40),)\n"
    )
    data = json.loads(CliRunner().invoke(app, ["show-matches", str(file), "--ranks", "4", "--json"]).stdout)
    shard = 2 * 10 * WIDTH * 4
    block = [*[("all_to_all", shard * 3 // 4)] * 4, ("all_gather", shard * 3)]
    assert [(x["op"], x["bytes"]) for x in data["collectives"]] == [*block * 3, ("all_gather", shard * 3)]
    assert (data["ranks"], len(data["split"])) == (4, 3)
    assert {(x["op"], x["source"]) for x in data["mixers"]} == {("cumsum", f"{file}:2")}
    assert CliRunner().invoke(app, ["export", str(file), "--ranks", "4", "-o", str(tmp_path / "a.html")]).exit_code == 0
    page = (tmp_path / "a.html").read_text()
    assert all(text in page for text in ("Tokens on 4 ranks", "all_to_all", "cumsum", "to_heads"))
