"""The GPU platform's decisions on fake CUDA tensors with stand-in timings, and its arithmetic on the CPU."""

import sys
from types import SimpleNamespace

import pytest
import qwen
import torch
import torch.nn.functional as F
from helpers import Function, Spy, assert_matches, assert_within_policy, error, in_fp32, rewrite
from ranks import fake_group
from torch._subclasses.fake_tensor import FakeTensorMode

import rewriter
from rewriter import ops
from rewriter._torch.operators import gpu_sdpa
from rewriter.api import preview
from rewriter.compiler.manager import PassManager
from rewriter.compiler.tuner import Ranking
from rewriter.ir.boundary import steps_of
from rewriter.ir.edit import trace
from rewriter.ir.passes import run_passes
from rewriter.ir.unit import Unit
from rewriter.options import Options
from rewriter.plan.graph import Plan
from rewriter.platforms import replay
from rewriter.platforms.gpu import libraries, mlp, operands
from rewriter.platforms.registry import find_platform
from rewriter.timing.race import Race, seconds_of

ON_THE_CPU = pytest.mark.filterwarnings("ignore:.*the platform cuda was asked for")
RANKING = Ranking()
TIMINGS = {"plain": 1, "cudnn": 0.9, "flash": 0.8, "efficient": 2}


@pytest.fixture
def on_a_hopper(monkeypatch, tmp_path):
    monkeypatch.setenv("REWRITER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(operands, "is_gpu", lambda device: True)
    monkeypatch.setattr(operands, "capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)


@pytest.fixture
def timings(monkeypatch, measured, on_a_hopper):
    """The seconds that every timing gives; `kinds` are the kinds of site that were asked about."""
    stand_in = SimpleNamespace(seconds=dict(TIMINGS), kinds=[])
    tuner = measured(lambda kind: stand_in.kinds.append(kind) or stand_in.seconds)
    monkeypatch.setitem(globals(), "RANKING", tuner)
    return stand_in


def lowered(function, *specs, **options):
    """The sites and the lowered graph, for fake CUDA tensors of these shapes and dtypes."""
    with FakeTensorMode():
        fakes = [torch.empty(shape, dtype=dtype, device="cuda") for shape, dtype in specs]
    unit = Unit(trace(function, fakes), Plan(), {}, "", is_block=True)
    run_passes(unit, PassManager(Options("cuda", **options), find_platform("cuda")).passes(RANKING.rank))
    return unit.plan.sites, unit.graph


def attention_site(mask=None, dtype=torch.bfloat16, size=128, **options):
    if torch.__version__ < "2.11" and torch.version.cuda and not torch.cuda.is_available():
        pytest.skip("this torch's SDPA asks for a driver even on fake tensors")
    specs = [((2, 24, 4173, size), dtype)] * 3 + ([mask] if mask else [])
    (site,), graph = lowered(
        lambda q, k, v, mask=None: ops.attention(q, k, v, mask, None, False, True), *specs, **options
    )
    return site, {str(node.target).split(".")[1] for node in graph.nodes if str(node.target).startswith("rewriter")}


PADDING = (2, 1, 1, 4173), torch.bool


@pytest.mark.parametrize(
    ("seconds", "kernel"),
    [({}, "flash"), ({"cudnn": 0.5}, "cudnn"), ({"plain": 0.82}, "plain"), ({"flash": 3}, "cudnn")],
)
def test_the_fastest_attention_is_chosen(timings, seconds, kernel):
    timings.seconds |= seconds
    site, operators = attention_site()
    assert (site.kernel, operators) == (kernel, set() if kernel == "plain" else {"gpu_attention"})
    assert [kind.count("(torch.bfloat16, [2, 24, 4173, 128])") for kind in timings.kinds] == [3]
    assert kernel == "cudnn" or "times the time of" in site.declined["cudnn"]


def test_padded_prompts_reach_the_kernel_without_a_mask(timings):
    site, operators = attention_site(PADDING)
    assert (site.kernel, operators) == ("flash", {"gpu_unpadded"})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mask": ((4173, 4173), torch.bool)}, "by query"),
        ({"mask": ((2, 1, 1, 4173), torch.bfloat16)}, "additive"),
        ({"mask": PADDING, "backend": "inductor_cudagraphs"}, "cannot wait"),
        ({"dtype": torch.float64}, "float64"),
        ({"size": 20}, "head size"),
    ],
)
def test_attention_declines_with_a_reason(timings, options, reason):
    site, _ = attention_site(**options)
    assert site.kernel == "plain"
    assert all(reason in site.declined[name] for name in libraries.IN_PYTORCH)


@pytest.mark.parametrize(
    ("seconds", "dtype", "kernel"),
    [(0.9, torch.bfloat16, "gelu_epilogue"), (1.1, torch.bfloat16, "plain"), (0.9, torch.float32, "plain")],
)
def test_gelu_goes_into_the_epilogue_where_that_is_faster(timings, seconds, dtype, kernel):
    timings.seconds = {"plain": 1, "gelu_epilogue": seconds}
    shapes = (2, 77, 64), (256, 64), (256,), (64, 256), (64,)
    (site,), graph = lowered(ops.gelu_mlp, *((shape, dtype) for shape in shapes))
    assert (site.kernel, "aten.gelu" in str(graph)) == (kernel, kernel == "plain")


def test_the_epilogue_is_called_with_the_right_operands():
    """On the CPU its GELU is the erf form, which is close enough to tell."""
    x, weight, bias = torch.randn(8, 16), torch.randn(32, 16) / 4, torch.randn(32)
    assert error(mlp.linear_gelu(x[None], weight, bias)[0], ops.gelu_mlp(x, weight, bias, None, None)) < 1e-3


def test_nothing_is_measured_without_a_gpu():
    report = rewriter.find_matches(qwen.tiny(blocks=1), kwargs=qwen.inputs(), platform="cuda")
    (site,) = [site for site in report.matches if site.op == "attention"]
    assert (site.kernel, site.declined["cudnn"]) == ("plain", "the tensors are not on a GPU")


def test_norm_and_rope_leave_no_opaque_call():
    def function(x, weight, cos, sin):
        return ops.rope(ops.rms_norm(x, weight, 1e-6), cos, sin, True)

    table = (4096, 1, 128), torch.float32
    sites, graph = lowered(function, ((1, 4096, 24, 128), torch.bfloat16), ((128,), torch.bfloat16), table, table)
    assert {site.kernel for site in sites} == {"plain", "shared_tables"}
    calls = [node for node in graph.nodes if node.op == "call_function" and torch.is_tensor(node.meta.get("val"))]
    assert all(node.meta["val"].is_cuda and not str(node.target).startswith("rewriter") for node in calls)


@ON_THE_CPU
def test_qwen_image_edit_as_lowered_for_a_gpu(timings):
    spy, inputs = Spy(), qwen.inputs("edit", torch.bfloat16, valid=[3, 9])
    model = qwen.tiny("edit", torch.bfloat16)
    exact, eager = qwen.tiny("edit", torch.bfloat16).float()(**in_fp32(inputs)), model(**inputs)
    assert_within_policy(rewriter.optimize(model, "cuda", backend=spy, strict=True)(**inputs), eager, exact)
    assert {site.kernel for site in rewriter.report(model).matches} == {"flash", "shared_tables", "plain"}
    assert not spy.operators & {"aten.argsort", "aten.stack"}  # they are done once a step, for all the blocks


@ON_THE_CPU
@pytest.mark.parametrize("kept", [[9, 9, 9], [0, 4, 9], [1]])
def test_leaving_padding_out(timings, kept):
    mask = (torch.randperm(9) < torch.tensor(kept)[:, None])[:, None, None]
    qkv = torch.randn(3, 4, 5, 16).half(), *torch.randn(2, 3, 2, 9, 16).half()

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.4, enable_gqa=True)

    assert assert_matches("attention", attend, *qkv, mask, platform="cuda").matches[0].kernel == "flash"


@pytest.mark.parametrize("name", libraries.IN_PYTORCH)
def test_the_calls_fit_pytorchs_schemas(name):
    query, key = (torch.empty(2, 4, tokens, 64, dtype=torch.bfloat16, device="meta") for tokens in (9, 17))
    assert gpu_sdpa(name, query, key, key, 0.1, False).shape == query.shape


@pytest.fixture
def flash_attn(monkeypatch):
    def flash_attn_func(q, k, v, softmax_scale):
        return ops.attention(q, k, v, None, softmax_scale, False, False)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_func=flash_attn_func, __version__="2"))
    libraries._package.cache_clear()
    yield
    libraries._package.cache_clear()


@pytest.mark.parametrize(("causal", "padded"), [(False, False), (True, False), (False, True)])
def test_the_tuner_keeps_the_kernels_that_run_and_agree(flash_attn, on_a_hopper, monkeypatch, causal, padded):
    def stand_in(name, q, k, v, scale, causal):
        if name == "efficient":
            raise AssertionError("no kernel for this GPU")
        return ops.attention(q, k, v, None, scale * (2 if name == "cudnn" else 1), causal, True)

    monkeypatch.setattr(libraries, "gpu_sdpa", stand_in)
    monkeypatch.setattr(libraries, "IN_PYTORCH", dict.fromkeys(libraries.IN_PYTORCH, lambda params: True))
    monkeypatch.setattr("rewriter.compiler.trials.LEAST_ELEMENTS", 0)
    mask = (torch.arange(32) != 1)[None, None, None] if padded else None
    args = torch.randn(1, 4, 16, 16).half(), *torch.randn(2, 1, 2, 32, 16).half(), mask
    model = Function(lambda *args: ops.attention(*args, None, causal, True))
    (graph,) = preview(model, args, None, Options("cuda", preview=True)).parts[0].graphs
    (site,) = graph.matches
    assert set(site.seconds) == {"plain", "flash", *["flash_attn_2"] * (not causal)}
    assert "accuracy policy" in site.declined["cudnn"]
    assert (
        site.kernel == "flash" or "no kernel for this GPU" in site.declined["efficient"]
    )  # after a winner, none is asked


class StandInRecorder:
    """Replays by running the same closure, which has the same fixed tensors as a CUDA graph."""

    recordings = 0

    def __init__(self, device):
        pass

    @staticmethod
    def stream(device):
        return 0

    def record(self, work):
        StandInRecorder.recordings += 1
        return work


def test_replays_follow_inputs_and_weights_and_keep_earlier_results(monkeypatch):
    monkeypatch.setattr(replay, "Recorder", StandInRecorder)
    monkeypatch.setattr(StandInRecorder, "recordings", 0)
    monkeypatch.setattr(replay, "race", lambda *_: Race(replayed=[1e-3], direct=[2e-3]))

    def block(size, weight, x):
        product = x @ weight
        return product[:, 1:], size, product[0]

    replayer, weights, calls = replay.Replayer(block, [1]), list(torch.randn(2, 8, 8)), []
    for step in range(12):
        weights[0].add_(1)
        for weight in weights:
            size = 3 + step % 2
            inputs = size, weight, torch.randn(1, 16)[:, ::2].expand(size, 8)
            calls.append((replayer(*inputs), block(*inputs)))
    assert all(torch.equal(new[0], old[0]) and new[1] == old[1] for new, old in calls)
    assert all(new[0].untyped_storage().data_ptr() == new[2].data_ptr() for new, _ in calls)
    assert StandInRecorder.recordings == 4  # two blocks at two shapes
    for _ in range(5):  # weights that keep moving are never recorded
        weights.append(torch.randn(8, 8))
        replayer(3, weights[-1], torch.randn(3, 8))
    assert StandInRecorder.recordings == 4


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: F.rms_norm(x.add_(1), [8]), "writes to an input"), (lambda x: F.rms_norm(x, [8]), "one GPU")],
)
@pytest.mark.parametrize("backend", ["inductor_cudagraphs", "cudagraphs"])
def test_a_region_that_cannot_be_replayed_is_reported(function, reason, backend):
    with pytest.warns(rewriter.RewriteWarning, match=reason):
        report = rewrite(function, torch.randn(2, 8), backend=backend, strict=False)
    assert [note.kind for note in report.fallbacks] == ["compile"]


@pytest.mark.parametrize(
    ("capability", "cudnn", "usable"),
    [
        ((7, 5), 91900, {"efficient"}),
        ((8, 0), 91002, {"efficient", "flash", "flash_attn_2", "flash_attn_4"}),
        ((9, 0), 91501, set(libraries.NAMES)),
        ((10, 0), 91501, set(libraries.NAMES) - {"flash_attn_3"}),
        ((12, 0), 91500, {"efficient", "flash", "flash_attn_2", "flash_attn_4"}),
    ],
)
def test_the_architecture_and_the_versions_rule_kernels_out(timings, monkeypatch, capability, cudnn, usable):
    monkeypatch.setattr(operands, "capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    monkeypatch.setattr(libraries, "_package", lambda name: SimpleNamespace())
    taking = {
        name
        for name in libraries.NAMES
        if attention_site(dtype=torch.float16, kernels={"attention": name})[0].kernel == name
    }
    assert taking == usable
    site, _ = attention_site(kernels={"attention": "efficient"})
    assert ("for bfloat16" in site.declined.get("efficient", "")) == (capability < (8, 0))


@pytest.mark.parametrize(("major", "kernel"), [(9, "flash_attn_4"), (10, "plain")])
def test_flash_attention_4_takes_wide_heads_on_a_hopper(timings, monkeypatch, major, kernel):
    monkeypatch.setattr(operands, "capability", lambda device: (major, 0))
    monkeypatch.setattr(libraries, "_package", lambda name: SimpleNamespace())
    timings.seconds = {"plain": 1, "flash_attn_4": 0.5}
    assert attention_site(size=192)[0].kernel == kernel


def test_an_upgrade_of_a_module_with_no_version_ends_its_timings(monkeypatch, tmp_path):
    def fingerprint(version):
        (tmp_path / "flash_attn_4-4.dist-info" / "METADATA").write_text(f"Name: flash-attn-4\nVersion: {version}\n")
        return libraries.installed()

    (tmp_path / "flash_attn_4-4.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "_package", lambda name: SimpleNamespace())
    assert fingerprint("4.0.0") == fingerprint("4.0.0") != fingerprint("4.0.1")


@pytest.mark.parametrize("index", [0, 1])
def test_a_timing_waits_for_its_own_device(monkeypatch, index):
    waits, device = [], torch.device("cuda", index)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: waits.append(device))
    seconds_of(list, device)
    assert waits == [device] * 2


def test_a_kernel_that_is_disabled_or_ruled_out_is_never_launched(on_a_hopper, monkeypatch):
    launched, args = set(), torch.randn(3, 1, 4, 16, 16).half()
    monkeypatch.setattr(libraries, "takes", lambda name, *rest: launched.add(name))
    monkeypatch.setattr(libraries, "_package", lambda name: SimpleNamespace())
    monkeypatch.setattr(operands, "capability", lambda device: (12, 0))
    monkeypatch.setattr("rewriter.compiler.trials.LEAST_ELEMENTS", 0)
    model = Function(lambda *args: ops.attention(*args, None, None, False, True))
    rewriter.find_matches(model, tuple(args), platform="cuda", disable=["cudnn", "flash_attn_2"])
    assert launched == {"flash", "efficient", "flash_attn_4"}


@pytest.mark.parametrize("fault", ["failure", "loss"])
def test_a_recording_that_fails_or_loses_is_dropped_and_reported(monkeypatch, fault):
    def record(self, work):
        attempts.append(work)
        if fault == "failure":
            raise RuntimeError("operation not permitted when stream is capturing")
        return work

    monkeypatch.setattr(StandInRecorder, "record", record)
    monkeypatch.setattr(replay, "Recorder", StandInRecorder)
    monkeypatch.setattr(replay, "race", lambda *_: Race(replayed=[2e-3], direct=[1e-3]))
    replayer, attempts = replay.Replayer(lambda x: [x + 1], []), []
    replayer.fallbacks = []
    assert all(torch.equal(replayer(x)[0], x + 1) for x in torch.randn(5, 3))
    assert (len(attempts), [x.kind for x in replayer.fallbacks]) == (
        1,
        ["replay" if fault == "failure" else "slower replay"],
    )


def test_on_eight_ranks_attention_is_tuned_for_all_tokens_of_its_heads(timings):
    def block(x, weight):
        q, k, v = (F.linear(x, weight + i).unflatten(-1, (24, 128)).transpose(1, 2) for i in range(3))
        return [x + ops.attention(q, k, v, None, None, False, True).transpose(1, 2).flatten(2)]

    with fake_group(8):
        sites, graph = lowered(block, ((1, 4101, 3072), torch.bfloat16), ((3072, 3072), torch.bfloat16), parallel=True)
    assert [site.op for site in sites] == ["attention"]
    assert timings.kinds[0].count("[1, 3, 4101, 128]") == 3
    assert [step.sent(8) for step in steps_of(graph.owning_module).values()] == [513 * 3072 * 2 * 7 // 8] * 4
