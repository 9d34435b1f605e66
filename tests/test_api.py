import copy
import gc
import inspect
import linecache
import pickle
import subprocess
import sys
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import Function, Spy, assert_within_policy
from toys import COUNTS, Block, Stack

import rewriter
from rewriter import RewriteError, RewriteWarning


@pytest.fixture
def model():
    return Stack()


@pytest.fixture
def x():
    return torch.randn(2, 5, 16)


def one_warning(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = [function(*args) for _ in range(2)][-1]
    (ours,) = [str(warning.message) for warning in caught if warning.category is RewriteWarning]
    return result, ours


def test_the_model_stays_what_it_was(model, x):
    keys, modules, signature, expected = (
        list(model.state_dict()),
        list(model.modules()),
        inspect.signature(model.blocks[0].forward),
        model(x),
    )
    attributes = [set(vars(module)) for module in modules]
    assert rewriter.optimize(model, backend="eager") is model
    assert_within_policy(model(x), expected)
    assert (type(model), list(model.state_dict()), list(model.modules())) == (Stack, keys, modules)
    assert inspect.signature(model.blocks[0].forward) == signature
    rewriter.restore(model)
    assert torch.equal(model(x), expected)
    assert [set(vars(module)) for module in modules] == attributes


def test_the_report_grows_with_the_calls(model, x):
    rewriter.optimize(model, backend="eager")
    assert not rewriter.report(model).counts
    model(x)
    model(x[:1])
    report = rewriter.report(model)
    assert report.counts == COUNTS
    norms = [site for site in report.matches if site.op == "rms_norm"]
    assert [site.module for site in norms] == ["blocks.0.norm", "blocks.1.norm", "blocks.2.norm", "final"]
    file, line = norms[0].source.rsplit(":", 1)
    assert "rsqrt" in linecache.getline(file, int(line))


def test_like_blocks_compile_once(x):
    spy = Spy()
    rewriter.optimize(Stack(12), backend=spy)(x)
    assert len(spy.graphs) == 2  # the block and the final norm


def test_a_model_without_blocks_is_one_region(x):
    spy = Spy()
    rewriter.optimize(Block(), backend=spy)(x)
    assert len(spy.graphs) == 1


def test_a_pipeline_has_its_transformer_optimized(model, x):
    pipeline = SimpleNamespace(transformer=model)
    assert rewriter.optimize(pipeline, backend="eager") is pipeline
    model(x)
    assert rewriter.report(pipeline).counts == rewriter.report(model).counts == COUNTS
    rewriter.restore(pipeline)
    with pytest.raises(ValueError, match="not optimized"):
        rewriter.report(model)


def test_disable(model, x):
    rewriter.optimize(model, backend="eager", disable="rms_norm")(x)
    assert rewriter.report(model).counts == {"gelu_mlp": 3}


@pytest.mark.parametrize(
    ("options", "valid"),
    [({"platform": "tpu"}, "cpu"), ({"backend": "tvm2"}, "inductor"), ({"disable": ["rmsnorm"]}, "rms_norm")],
)
def test_an_unknown_name_lists_the_valid_ones(model, options, valid):
    with pytest.raises(ValueError, match=f"unknown .*choose from: .*{valid}"):
        rewriter.optimize(model, **options)
    assert "forward" not in vars(model.blocks[0])


def test_something_that_is_no_model():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module or a pipeline"):
        rewriter.optimize(torch.sin)


def test_gradients_come_from_the_original_code(model, x):
    reference = copy.deepcopy(model)
    rewriter.optimize(model, backend="eager", strict=True)
    with torch.enable_grad():
        out, warning = one_warning(model, x)
        out.sum().backward()
        reference(x).sum().backward()
    assert "gradients" in warning
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), reference.parameters(), strict=True))
    assert {note.kind for note in rewriter.report(model).fallbacks} == {"gradients"}
    model(x)
    assert rewriter.report(model).counts == COUNTS


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes(model, x, mode):
    reference = copy.deepcopy(model.requires_grad_(False))
    rewriter.optimize(model, backend="aot_eager", strict=True)
    with mode():
        actual, eager = model(x.clone()), reference(x)
    assert_within_policy(actual, eager, reference(x))
    assert rewriter.report(model).counts == COUNTS


def fails_to_compile(graph, example_inputs):
    raise RuntimeError("out of cheese")


def fails_to_run(graph, example_inputs):
    return lambda *inputs: fails_to_compile(graph, inputs)


@pytest.mark.parametrize("backend", [fails_to_compile, fails_to_run])
def test_a_failing_backend(model, x, backend):
    expected = model(x)
    out, warning = one_warning(rewriter.optimize(model, backend=backend), x)
    assert torch.equal(out, expected)
    report = rewriter.report(model)
    assert "out of cheese" in warning
    assert not report.counts
    assert len([note for note in report.fallbacks if "out of cheese" in note.reason]) == 4
    with pytest.raises(RewriteError, match="out of cheese"):
        rewriter.optimize(model, backend=backend, strict=True)(x)


class Skipping(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        x = super().forward(x)
        return x if x.sum() > 0 else -x


def test_a_graph_break(x):
    model = Stack(block=Skipping)
    reference = copy.deepcopy(model)
    out, warning = one_warning(rewriter.optimize(model, backend="eager"), x)
    assert_within_policy(out, reference(x))
    assert "test_api.py" in warning
    assert model.blocks[0].calls == 2
    report = rewriter.report(model)
    assert report.counts == COUNTS
    assert [note.kind for note in report.fallbacks] == ["graph break"] * 3
    with pytest.raises(RewriteError, match="one graph"):
        rewriter.optimize(model, strict=True, backend="eager")(x)


def test_wrong_inputs_raise_the_models_own_error(model, x):
    rewriter.optimize(model, backend="eager", strict=True)
    with pytest.raises(RuntimeError, match="must match the size"):
        model(x[..., :3])
    model(x)
    report = rewriter.report(model)
    assert (report.counts, report.fallbacks) == (COUNTS, [])


def test_endless_recompiling_stops_with_a_warning(x):
    model = rewriter.optimize(Function(lambda x, text: x * len(text)), backend="eager")
    with pytest.warns(RewriteWarning, match="its 16 compiles"):
        for step in range(20):
            assert torch.equal(model(x, "." * step), x * step)


def test_a_hook_added_after_the_first_call(model, x):
    reference = copy.deepcopy(model)
    rewriter.optimize(model, backend="eager")(x)
    for each in (model, reference):
        each.blocks[1].norm.register_forward_hook(lambda module, args, out: out * 2)
    assert_within_policy(model(x), reference(x))


def test_weights_are_never_stale(model, x):
    other = Stack()
    rewriter.optimize(model)(x)
    model.load_state_dict(other.state_dict())
    assert_within_policy(model(x), other(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_optimized_and_independent(model, x, duplicate):
    expected = rewriter.optimize(model, backend="eager")(x)
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    rewriter.restore(model)
    assert torch.equal(twin(x), expected)
    assert rewriter.report(twin).counts == COUNTS


def test_restore_frees_the_graphs(model, x):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(weakref.ref(graph))
        return graph.forward

    rewriter.optimize(model, backend=backend)(x)
    rewriter.restore(model)
    gc.collect()
    assert [graph() for graph in graphs] == [None, None]


def test_find_matches_leaves_no_trace(x):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.Dropout(), Stack()).train()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert rewriter.find_matches(model, (x,)).counts == COUNTS
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert not any("forward" in vars(module) for module in model.modules())


def test_find_matches_on_an_optimized_model(model, x):
    rewriter.optimize(model, backend="eager", disable=["gelu_mlp"])
    assert rewriter.find_matches(model, kwargs={"x": x}).counts == COUNTS
    model(x)
    assert rewriter.report(model).counts == {"rms_norm": 4}


def test_no_torch_setting_is_left_changed(model, x):
    configs = [torch._dynamo.config, torch._inductor.config, torch.fx.experimental._config]
    before = [config.get_config_copy() for config in configs]
    rewriter.optimize(model)(x)
    assert [config.get_config_copy() for config in configs] == before


def test_importing_is_light():
    code = "import sys, rewriter; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


class Processor:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:]) * self.factor


def test_blocks_share_a_graph_while_their_callable_objects_agree():
    blocks = [torch.nn.Sequential(Function(Processor(factor))) for factor in (2.0, 2.0, -1.0)]
    model, spy, x = torch.nn.Sequential(*blocks), Spy(), torch.randn(2, 8)
    expected = model(x)
    torch.testing.assert_close(rewriter.optimize(model, backend=spy)(x), expected)
    assert len(spy.graphs) == 2
