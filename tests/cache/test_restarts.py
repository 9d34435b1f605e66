"""Compiled code that outlives its model: in the cache, and in a file. Stale code is a wrong result."""

import copy
import itertools
import json
import os
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy
from torch import nn
from torch.testing import assert_close
from toys import COUNTS, Block, Stack
from typer.testing import CliRunner

import rewriter
from rewriter import RewriteError, RewriteWarning
from rewriter.cache.artifacts import stop_sharing
from rewriter.cache.disk import cache_contents, cached_file, digest
from rewriter.cli import app
from rewriter.extend import require

X = torch.linspace(-1, 2, 96).view(2, 3, 16)
SOURCE = """
import torch, torch.nn.functional as F
from torch import nn
from rewriter import ops
from rewriter.extend import Kernel

GAIN = 2.0

def helper(x, shift=1.0):
    return F.silu(x) * 3 + shift

@torch.compiler.allow_in_graph
def unseen(x):
    return inner(x)

def inner(x):
    return x - 7

def own_norm(x, weight, eps):
    return F.rms_norm(x, [x.size(-1)], weight, eps) + 0

class Block(nn.Module):
    def __init__(self, width=16, eps=1e-6, mode="sum"):
        super().__init__()
        self.norm, self.linear, self.mode = nn.RMSNorm(width, eps), nn.Linear(width, width), mode

    def forward(self, x):
        y = unseen(helper(self.linear(self.norm(x)))) * GAIN
        return x + y if self.mode == "sum" else x - y

class Model(nn.Module):
    def __init__(self, depth=2, **config):
        super().__init__()
        self.blocks = nn.ModuleList(Block(**config) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

model, example_inputs = Model, (torch.randn(2, 3, 16),)
kernel = Kernel("own", ops.rms_norm, own_norm)
"""
_serial = itertools.count()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, own_graphs):
    monkeypatch.setenv("REWRITER_CACHE_DIR", str(tmp_path / "the cache"))
    return tmp_path / "the cache"


@pytest.fixture
def restart(monkeypatch):
    """Runs the source as a module with a new name, and leaves a model nothing but the disk to draw on."""

    def run(old="", new=""):
        stop_sharing()
        module = ModuleType(f"user_{next(_serial)}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        assert old in SOURCE
        exec(SOURCE.replace(old, new), vars(module))
        return module

    return run


def origins(model):
    return [made.origin for made in rewriter.report(model).compiles]


def served(model, x=X, **options):
    """With the check off, since it would hide stale code."""
    expected = model(x)
    assert_close(rewriter.optimize(model, **{"backend": "eager", "check": False, **options})(x), expected)
    return model


def without_compiles(report):
    return {**report.to_dict(), "compiles": None, "calls": None}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_restart_runs_no_pass(restart, monkeypatch, backend):
    first = served(restart().Model(), backend=backend)
    second = restart().Model()
    monkeypatch.setattr("rewriter.compiler.pipeline.run_passes", None)
    served(second, torch.randn(5, 7, 16), backend=backend, check=True, strict=True)
    assert (origins(first), origins(second)) == (["compiled"], ["cache"])
    assert without_compiles(rewriter.report(second)) == without_compiles(rewriter.report(first))


def test_a_trace_with_stored_code_keeps_its_guards(restart):
    served(restart().Model())
    model = served((code := restart()).Model())
    plain = rewriter.restore(copy.deepcopy(model))
    assert_close(model(X[:1]), plain(X[:1]))
    code.GAIN = 5.0
    assert_close(model(X), plain(X))
    assert origins(model) == ["cache", "compiled", "compiled"]


def patched_linear(self, x):
    return F.linear(x, self.weight) + 1


EDITS = {
    "the model's source": {"edit": ("x + y if", "x * y if")},
    "a helper": {"edit": ("* 3 +", "* 4 +")},
    "a helper's default": {"edit": ("shift=1.0", "shift=2.0")},
    "a helper that Dynamo does not see": {"edit": ("x - 7", "x - 8")},
    "a global": {"edit": ("GAIN = 2.0", "GAIN = 3.0")},
    "a patched function": {"patch": (F, "silu", F.mish)},
    "a patched operator": {"patch": (F, "linear", lambda x, w, b: x @ w.T)},
    "a patched method": {"patch": (nn.Linear, "forward", patched_linear)},
    "a number in the config": {"config": {"eps": 0.5}},
    "a word in the config": {"config": {"mode": "difference"}},
    "the dtype": {"dtype": torch.float64, "cause": "the dtype of .* was float32, and is float64"},
    "the threads": {"patch": (torch, "get_num_threads", lambda: 77), "cause": "threads was .*, and is 77"},
    "a kernel's code": {"edit": ("eps) + 0", "eps) * 1")},
    "what a kernel reads": {"edit": ("eps) + 0", "eps) + (GAIN - 2) / 1e30")},
}
MISFITS = {
    "an option": {"options": {"disable": ["rms_norm"]}, "cause": "the option disable"},
    "torch's version": {"patch": (torch, "__version__", type(torch.__version__)(f"{torch.__version__}9"))},
    "the instruction set": {"patch": (torch.backends.cpu, "get_cpu_capability", lambda: "SVE"), "cause": "SVE"},
    "a setting of Inductor's": {"inductor": {"unroll_reductions_threshold": 3}, "cause": "Inductor"},
}


@pytest.fixture
def changed(restart, monkeypatch, request, tmp_path):
    """Saves a file, makes a change, and gives a function that builds the model, with its input and options."""

    def make(change):
        code = restart()
        rewriter.save(served(code.Model(), kernels={"rms_norm": code.kernel}), tmp_path / "file")
        code, dtype = restart(*change.get("edit", ())), change.get("dtype", torch.float32)
        if "patch" in change:
            monkeypatch.setattr(*change["patch"])
        request.addfinalizer((undo := ExitStack()).close)
        undo.enter_context(torch._inductor.config.patch(change.get("inductor", {})))
        options = {"kernels": {"rms_norm": code.kernel}, **change.get("options", {})}
        return lambda: code.Model(**change.get("config", {})).to(dtype), X.to(dtype), options

    return make


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_misses_the_cache_and_the_file(changed, tmp_path, name):
    build, x, options = changed(EDITS[name])
    expected = (model := build())(x)
    with pytest.warns(RewriteWarning, match=f"does not cover.*{EDITS[name].get('cause', '')}"):
        assert_close(rewriter.load(model, tmp_path / "file", check=False, **options)(x), expected)
    assert origins(model) == ["compiled"]


@pytest.mark.parametrize("name", MISFITS)
def test_another_setting_misses_the_cache_and_makes_load_refuse(changed, tmp_path, name):
    build, x, options = changed(MISFITS[name])
    with pytest.raises(RewriteError, match=f"does not fit.*{MISFITS[name].get('cause', 'torch was')}"):
        rewriter.load(model := build(), tmp_path / "file", **options)
    with pytest.raises(ValueError, match="not optimized"):
        rewriter.report(model)
    assert origins(served(model, x, **options)) == ["compiled"]


def test_another_releases_file_gives_its_options(changed, tmp_path):
    build, x, options = changed({"patch": (rewriter, "__version__", "9.9")})
    with pytest.warns(RewriteWarning, match="compiled again.*9.9"):
        (model := rewriter.load(build(), tmp_path / "file", strict=True, **options))(x)
    assert (origins(model), rewriter.report(model).backend) == (["compiled"], "eager")


def test_code_that_has_moved_or_has_other_names_hits_and_is_reported_as_it_is_now(restart):
    served(restart().Model())
    code = restart(SOURCE, "\n" * 100 + SOURCE.replace("self.norm", "self.first"))
    model = served(code.Model())
    site, foreseen = rewriter.report(model).matches[0], rewriter.find_matches(model, (X,)).matches[0]
    assert origins(model) == ["cache"] and site.module == "blocks.0.first"
    assert site.source == foreseen.source and int(site.source.rpartition(":")[2]) > 100


def test_with_no_change_those_are_used(restart, tmp_path):
    code = restart()
    rewriter.save(served(code.Model(), kernels={"rms_norm": code.kernel}), tmp_path / "file")
    options = {"kernels": {"rms_norm": (code := restart()).kernel}}
    (loaded := rewriter.load(code.Model(), tmp_path / "file", **options))(X)
    options = {"kernels": {"rms_norm": (code := restart()).kernel}}
    assert (origins(loaded), origins(served(code.Model(), **options))) == (["file"], ["cache"])


def test_a_changed_rule(tmp_path, monkeypatch):
    from own_rule import example_inputs, model, rules

    make, inputs = lambda: copy.deepcopy(model), example_inputs
    (first := rewriter.optimize(make(), backend="eager", rules=rules))(*inputs)
    rewriter.save(first, tmp_path / "file")
    assert rewriter.report(rewriter.load(make(), tmp_path / "file")).counts == rewriter.report(first).counts
    with pytest.raises(RewriteError, match="the option rules"):
        rewriter.load(make(), tmp_path / "file", rules=[])
    monkeypatch.setattr(rules[0], "check", lambda self, m: require(False, "it is off"))
    with pytest.warns(RewriteWarning, match="does not cover"):
        (second := rewriter.load(make(), tmp_path / "file"))(*inputs)
    assert origins(second) == ["compiled"] and "soft_cap" not in rewriter.report(second).counts


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("REWRITER_CACHE_GRAPHS", "0")
    model = served(Stack())
    model(X[:1])
    rewriter.save(model, path := tmp_path / "my model.rw")
    stop_sharing()
    return path, rewriter.report(model)


def test_a_file_serves_other_weights_and_reports_as_before(file):
    path, report = file
    plain = Stack()
    model = rewriter.load(copy.deepcopy(plain), path, max_compiles=0, strict=True)
    assert without_compiles(rewriter.report(model)) == without_compiles(report)
    for x in (X[:1], torch.randn(4, 9, 16)):
        assert_close(model(x), plain(x))
    assert (set(origins(model)), rewriter.report(model).counts) == ({"file"}, COUNTS)


def test_a_file_holds_no_weight(tmp_path):
    rewriter.save(model := served(Stack()), tmp_path / "file")
    with zipfile.ZipFile(tmp_path / "file") as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    assert not any(x.numpy().tobytes()[:16] in contents for x in model.state_dict().values())


@pytest.mark.parametrize(("limit", "kind", "counts"), [(16, "late", COUNTS), (0, "recompiles", {})])
def test_a_call_that_the_file_does_not_cover_is_reported(file, limit, kind, counts):
    plain = Stack()
    model = rewriter.load(copy.deepcopy(plain), file[0], max_compiles=limit)
    with pytest.warns(
        RewriteWarning, match=r"x was float32\[.*, .*, .*\] on cpu, and is float32\[\w+, \w+\] on cpu now"
    ):
        assert_close(model(X[0]), plain(X[0]))
    report = rewriter.report(model)
    assert ({note.kind for note in report.fallbacks}, report.counts) == ({kind}, counts)


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_a_loaded_model_is_saved_with_what_it_has_not_used_and_what_it_has_added(file):
    (model := rewriter.load(Stack(), file[0]))(X[0])
    rewriter.save(model, file[0])
    again = rewriter.load(Stack(), file[0], max_compiles=0, strict=True)
    for x in (X, X[:1], X[0]):
        again(x)
    assert set(origins(again)) == {"file"}


def test_a_model_with_other_regions_is_refused(file):
    with pytest.raises(RewriteError, match=r"blocks\.3"):
        rewriter.load(Stack(4), file[0])


def rezipped(path, **manifest):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts["manifest.json"] = json.dumps(json.loads(parts["manifest.json"]) | manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in parts.items():
            archive.writestr(name, contents)


def test_a_damaged_or_foreign_file(file):
    path, whole = file[0], file[0].read_bytes()
    half = len(whole) // 2
    for contents in (b"", b"text", whole[:half], whole[:-1], whole[:half] + bytes(64) + whole[half + 64 :]):
        path.write_bytes(contents)
        with pytest.raises(RewriteError, match="damaged, or was not written by"):
            rewriter.load(Stack(), path)
    torch.save({}, path)
    with pytest.raises(RewriteError, match="damaged, or was not written by"):
        rewriter.load(Stack(), path)
    path.write_bytes(whole)
    rezipped(path, version=3)
    with pytest.raises(RewriteError, match="has format 3"):
        rewriter.load(Stack(), path)


def test_a_damaged_entry_in_the_cache_is_made_again(restart, cache):
    served(restart().Model())
    (entry,) = cache.glob("graph-*")
    entry.write_bytes(entry.read_bytes()[:-100])
    entry.with_name(entry.name[:-20] + digest(b"foreign")).write_bytes(b"foreign")
    assert [origins(served(restart().Model())) for _ in range(2)] == [["compiled"], ["cache"]]


def test_stored_code_that_gives_a_wrong_result_is_dropped(restart, monkeypatch):
    served(restart().Model(), backend="inductor")
    with monkeypatch.context() as patch, pytest.warns(RewriteWarning, match="stored code is not used"):
        patch.setattr("rewriter._torch.backend_code.InductorCode.loaded", lambda *_: lambda *inputs: [X + 1])
        assert origins(served(restart().Model(), backend="inductor", check=True)) == ["cache", "compiled"]


def test_state_and_writes_are_restored_too(restart):
    def function(x, log):
        log["last"] = x.add_(1).sum()
        return F.rms_norm(x, [16])

    for origin in ("compiled", "cache"):
        restart()
        model, given, expected = rewriter.optimize(Function(function)), (X.clone(), {}), (X.clone(), {})
        assert_close((model(*given), given), (function(*expected), expected))
        assert origins(model) == [origin] and given[0]._version > 0


def from_a_file(build, path, *calls, **options):
    """Makes the calls on one model, and on another that has only the first one's file. Returns the second."""
    first, plain = rewriter.optimize(build(), **{"backend": "eager", **options}), build()
    for call in calls:
        call(first)
    rewriter.save(first, path)
    second = rewriter.load(copy.deepcopy(plain), path, max_compiles=0, strict=True)
    for call in calls:
        assert_close(call(second), call(plain))
    report = rewriter.report(second)
    assert "file" in origins(second) and not report.as_written and report.counts == rewriter.report(first).counts
    return second


def breaking(x):
    y = F.rms_norm(x, [16])
    head = x[:1]
    torch._dynamo.graph_break()
    return F.rms_norm(y + head, [16]), head


def idle(x):
    return x.view(x.shape)


def selecting(x):
    return F.rms_norm(x[x[..., 0] > 0], [16]) * torch.tensor([2.0])


def writing_and_viewing(x):
    return F.rms_norm(x.add_(1), [16]), x[1:].T


@pytest.mark.filterwarnings("ignore:.*no rewrite spans:rewriter.RewriteWarning")
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("function", [breaking, selecting, writing_and_viewing, idle])
def test_awkward_code_is_saved(function, backend, tmp_path):
    from_a_file(lambda: Function(function), tmp_path / "file", lambda model: model(X[1].clone()), backend=backend)


def test_code_that_needs_torchs_run_time_comes_from_inductors_own_artifacts(tmp_path):
    from torch._dynamo.utils import counters
    from torch._inductor import utils

    fresh = getattr(utils, "fresh_cache", None) or utils.fresh_inductor_cache
    (first := rewriter.optimize(Function(writing_and_viewing)))(X[0].clone())
    rewriter.save(first, tmp_path / "file")
    with fresh():
        hits, x = counters["inductor"]["fxgraph_cache_hit"], X[0].clone()
        _, view = rewriter.load(Function(writing_and_viewing), tmp_path / "file", max_compiles=0, strict=True)(x)
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1 and view.data_ptr() == x[1].data_ptr()


def test_a_first_call_on_a_view_is_covered(file):
    rewriter.load(Stack(), file[0], max_compiles=0, strict=True)(torch.randn(3, 3, 16)[1:])


def adapted(name, strength):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["mlp.0"], init_lora_weights=False)
    return at_strength(peft.inject_adapter_in_model(config, Stack(2), name).eval(), strength)


def at_strength(model, strength):
    for block in model.blocks:
        block.mlp[0].scaling = dict.fromkeys(block.mlp[0].scaling, strength)
    return model


@pytest.mark.parametrize("origin", ["file", "cache"])
def test_an_adapter_with_another_name_and_strength_is_served(tmp_path, monkeypatch, origin):
    first = served(adapted("ours", 1.0))
    first(X[:1])
    at_strength(first, 0.5)(X)
    rewriter.save(first, tmp_path / "file")
    stop_sharing()
    plain, model, options = adapted("theirs", 0.7), adapted("theirs", 0.7), {"max_compiles": 0, "strict": True}
    if origin == "file":
        monkeypatch.setenv("REWRITER_CACHE_GRAPHS", "0")
        rewriter.load(model, tmp_path / "file", **options)
    else:
        rewriter.optimize(model, backend="eager", **options)
    for strength, x in [(0.7, X), (0.2, X), (1.0, X[:1])]:
        assert_close(at_strength(model, strength)(x), at_strength(plain, strength)(x))
    assert set(origins(model)) == {origin} and "ours" not in json.dumps(rewriter.report(model).to_dict())


def test_a_file_that_was_built_on_a_warm_cache_serves_its_calls(tmp_path, monkeypatch, restart):
    at_strength(earlier := served(adapted("ours", 0.5)), 0.7)(X)
    restart()
    rewriter.save(built := served(adapted("ours", 0.7)), tmp_path / "file")
    assert (origins(earlier)[-1], set(origins(built))) == ("compiled", {"cache"})
    restart()
    monkeypatch.setenv("REWRITER_CACHE_GRAPHS", "0")
    plain, model = adapted("ours", 0.7), adapted("ours", 0.7)
    assert_close(rewriter.load(model, tmp_path / "file", max_compiles=0, strict=True)(X), plain(X))


class Counted(Block):
    count = 1

    def forward(self, x, steps=1):
        for _ in range(steps):
            x = x.sin()
        return super().forward(x) * self.count


@pytest.mark.parametrize("calls", [[(count, 1) for count in range(2, 7)], [(2, 20), (2, 1)]], ids=["count", "loop"])
def test_a_file_serves_its_calls_in_another_order(tmp_path, monkeypatch, restart, calls):
    monkeypatch.setenv("REWRITER_CACHE_GRAPHS", "0")
    plain, built = Counted(), rewriter.optimize(Counted(), backend="eager")
    for built.count, steps in calls:
        built(X, steps)
    rewriter.save(built, tmp_path / "file")
    restart()
    model = rewriter.load(copy.deepcopy(plain), tmp_path / "file", max_compiles=0, strict=True)
    for plain.count, steps in reversed(calls):
        model.count = plain.count
        assert_close(model(X, steps), plain(X, steps))


@pytest.mark.parametrize("strict", [False, True])
def test_save_says_what_the_file_lacks(tmp_path, strict):
    model = Stack()
    model.head = Function(lambda x: F.rms_norm(x.as_strided((2, 16), (1, 1)), [16]))
    served(model, strict=strict)
    with pytest.raises(RewriteError, match="lacks code of head") if strict else pytest.warns(match="lacks code of"):
        rewriter.save(model, tmp_path / "file")
    assert (tmp_path / "file").exists() != strict
    assert "where in its storage" in rewriter.report(model).compiles[-1].not_stored


@pytest.mark.parametrize("why", ["not been called", "backend is a function"])
def test_save_refuses_and_leaves_the_old_file(tmp_path, cache, why):
    (path := tmp_path / "file").write_text("old")
    model = rewriter.optimize(Stack(), backend=Spy() if "backend" in why else "eager")
    if "called" not in why:
        model(X)
    with pytest.raises(RewriteError, match=why):
        rewriter.save(model, path)
    assert path.read_text() == "old" and not list(cache.glob("graph-*"))


SERVER = """
import copy, sys, torch, rewriter
from model import Model
plain, x = Model(width=256), torch.randn(3, 200, 256)
model = rewriter.load(copy.deepcopy(plain), sys.argv[1], strict=True)
with torch.no_grad():
    torch.testing.assert_close(model(x), plain(x), atol=1e-4, rtol=1e-4)
report = rewriter.report(model)
print(report.backend, *{x.origin for x in report.compiles}, *{x.kernel for x in report.tuned}, report.fallbacks)
"""


@pytest.mark.slow
def test_two_builds_at_once_and_a_server_with_no_compiler(tmp_path):
    source = SOURCE.replace("= Model, (torch.randn(2, 3, 16),)", "= Model(width=256), (torch.randn(2, 3, 256),)")
    (tmp_path / "model.py").write_text(source)
    build = [sys.executable, "-c", "from rewriter.cli import app; app()", "build", "model.py", "-o", "my file"]
    builds = [subprocess.Popen([*build, "--kernel", "linear=cpp_gemm"], cwd=tmp_path) for _ in range(2)]
    assert [process.wait() for process in builds] == [0, 0]
    bare = dict.fromkeys(["REWRITER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "PATH"], str(tmp_path / "empty"))
    server = [sys.executable, "-c", SERVER, "my file"]
    printed = subprocess.run(server, cwd=tmp_path, env=os.environ | bare, stdout=subprocess.PIPE, text=True).stdout
    assert printed.split() == ["inductor", "file", "cpp_gemm", "[]"]


def test_the_cache_keeps_to_its_bound_and_drops_the_longest_unused(monkeypatch):
    monkeypatch.setenv("REWRITER_CACHE_MB", "1")
    paths = {}
    for age, name in enumerate("abac"):
        paths[name] = cached_file("entry", digest(name), lambda: bytes(400_000))
        if age < 2:
            os.utime(paths[name], (age, age))
    assert [name for name, path in paths.items() if path.exists()] == ["a", "c"]


def test_the_command_shows_and_clears_the_cache_alone(cache):
    served(Stack())
    (cache / "my-notes").write_text("mine")
    shown = json.loads(CliRunner().invoke(app, ["cache", "--json"]).stdout)
    assert shown["kinds"]["graph"]["entries"] == 3 and shown["bytes"] == cache_contents()["bytes"] > 0
    assert "0.0 MB of at most 1024 MB" in CliRunner().invoke(app, ["cache", "--clear"]).stdout
    assert [path.name for path in cache.iterdir()] == ["my-notes"]


HIDDEN = {
    "a method that is added to tensors": ("torch.Tensor.extra = lambda x: x * K", "x.extra()"),
    "a method of an enumeration": (
        "class Mode(enum.Enum):\n  a = 1\n  def f(self, x): return x * K\nown = Mode.a",
        "self.own.f(x)",
    ),
    "a sentinel": ("a, b = object(), object()\nown = a if K == 2 else b", "x * 2 if self.own is a else x * 3"),
    "an object that unseen code reads": (
        "config = argparse.Namespace(k=K)\n@torch.compiler.allow_in_graph\ndef f(x): return x * config.k",
        "f(x)",
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_change_that_dynamos_guards_do_not_show(restart, monkeypatch, name):
    monkeypatch.setattr(torch.Tensor, "extra", None, raising=False)
    prelude, result = HIDDEN[name]
    source = f"""import argparse, enum, torch\nown = None\n{prelude}
class Model(torch.nn.Module):
    def forward(self, x):
        x = torch.nn.functional.rms_norm(x, [16])
        return {result}
model = Model()
model.own = own
"""
    models = [served(restart(SOURCE, source.replace("K", k)).model) for k in "223"]
    assert list(map(origins, models)) == [["compiled"], ["cache"], ["compiled"]]


def test_frozen_weights_and_a_hook_do_not_keep_a_file_from_serving(tmp_path):
    (plain := Block()).norm.register_forward_hook(lambda module, args, result: result + 1)
    rewriter.save(served(copy.deepcopy(plain), strict=True), tmp_path / "file")
    model = rewriter.load(copy.deepcopy(plain), tmp_path / "file", max_compiles=0, strict=True)
    for is_trainable in (False, True, False):
        assert_close(model.requires_grad_(is_trainable)(X), plain(X))
    assert origins(model) in (["file"], ["file", "shared"])
