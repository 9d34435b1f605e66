"""Like blocks share a graph. Whatever a backend's settings, it neither writes to a weight nor copies one."""

import copy
import warnings
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from helpers import Function, Spy
from machine import launched_by, needs_mindiesd, on_npu, only_a2
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from toys import Stack

import rewriter
from rewriter.cache.artifacts import stop_sharing
from rewriter.platforms import replay
from rewriter.platforms.ascend import backends

pytestmark = only_a2


def assert_serves(**options):
    """Three steps' results are compared only at the end, so that one which was overwritten shows."""
    plain, inputs = Stack().to("npu"), list(on_npu(torch.randn(3, 2, 5, 16)))
    model, given = rewriter.optimize(copy.deepcopy(plain), strict=True, **options), copy.deepcopy(inputs)
    results = [(model(x), model.blocks[0](x)) for x in given]
    assert_close(results, [(plain(x), plain.blocks[0](x)) for x in inputs], atol=1e-4, rtol=1e-4)
    assert_close((model.state_dict(), given), (plain.state_dict(), inputs), atol=0, rtol=0)
    return model, inputs[0]


@pytest.fixture
def mindie(monkeypatch):
    """Sets its switches, and gives the package."""
    from mindiesd import compilation

    def with_switches(**switches):
        for name, setting in switches.items():
            monkeypatch.setattr(compilation.CompilationConfig, name, setting, raising=False)
        return compilation

    return with_switches


@needs_mindiesd
def test_by_itself_mindies_acl_graph_overwrites_the_first_calls_tensors(mindie):
    compilation = mindie(aclgraph_only=True)
    if not hasattr(compilation.CompilationConfig, "aclgraph_lazy_capture"):
        pytest.skip("this mindiesd always records on copies")
    run = mindie(aclgraph_lazy_capture=True).MindieSDBackend()(torch.sin, [])
    first, second = (on_npu(torch.randn(4)) for _ in range(2))
    run(first)
    assert_close(run(second), second.sin())
    assert torch.equal(first, second)


@needs_mindiesd
@pytest.mark.parametrize(
    ("switches", "is_the_users"),
    [
        ({"aclgraph_only": True, "safe_output_mode": False, "aclgraph_max_entries": 1}, False),
        ({"aclgraph_with_compile": True, "aclgraph_lazy_capture": True}, False),
        ({"aclgraph_only": True, "aclgraph_lazy_capture": True}, True),
    ],
)
def test_mindies_acl_graphs_are_not_used_and_that_is_said(mindie, switches, is_the_users, tmp_path):
    compilation = mindie(**switches)
    with pytest.warns(rewriter.RewriteWarning, match="ACL graph switches are not followed"):
        model, x = assert_serves(backend=compilation.MindieSDBackend() if is_the_users else "auto")
    assert not any("Copy" in name or "Async" in name for name in launched_by(model, x))
    assert all(getattr(compilation.CompilationConfig, name) == setting for name, setting in switches.items())
    if not is_the_users:
        rewriter.save(model, tmp_path / "file")
        stop_sharing()
        loaded = rewriter.load(rewriter.restore(copy.deepcopy(model)), tmp_path / "file", max_compiles=0, strict=True)
        with warnings.catch_warnings(action="ignore"):
            assert_close(loaded(x), model(x))


@needs_mindiesd
def test_freezing_bakes_no_weight(mindie):
    with torch._inductor.config.patch(freezing=True):
        mindie(enable_freezing=True)
        assert rewriter.report(assert_serves()[0]).fallbacks == []


@needs_mindiesd
@pytest.mark.parametrize("is_the_users", [False, True])
def test_a_copy_that_is_returned_stays_a_copy(mindie, is_the_users):
    def block(x, weight):
        return torch.rms_norm(x, [8], weight), weight.clone(), x.clone()[0]

    inputs = on_npu((torch.randn(2, 8), torch.randn(8)))
    backend = import_module("mindiesd.compilation").MindieSDBackend() if is_the_users else "auto"
    model, before = rewriter.optimize(Function(block), backend=backend, strict=True), copy.deepcopy(inputs)
    for result in model(*inputs):
        result.zero_()
    assert rewriter.report(model).backend == ("MindieSDBackend" if is_the_users else "mindiesd")
    assert_close(inputs, before)


def test_npugraphs_records_each_block_on_its_own_weights(monkeypatch):
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.copy_.default:
                copied.update(x.data_ptr() for x in args[:2])
            return operator(*args, **(kwargs or {}))

    def watched(self, *args, replay=replay.Replayer._replay):
        with Copies():
            return replay(self, *args)

    copied = set()
    monkeypatch.setattr(replay.Replayer, "_replay", watched)
    monkeypatch.setattr(replay, "race", lambda *_: SimpleNamespace(best={"replayed": 1, "direct": 2}))
    model, x = assert_serves(backend="npugraphs")
    assert launched_by(model, x)["aclmdlRIExecuteAsync"] == 4  # three blocks and the last norm
    assert copied and copied.isdisjoint(weight.data_ptr() for weight in model.parameters())
    model.blocks[1].norm.weight.data *= 2
    assert_close(model(x), rewriter.restore(model)(x), atol=1e-4, rtol=1e-4)


def test_npugraph_ex_is_told_to_keep_blocks_and_results_apart(monkeypatch):
    def backend(graph, example_inputs, options):
        # It tells weights by their class, and files its recordings under their addresses.
        given.append((options, sum(isinstance(x, torch.nn.Parameter) for x in example_inputs)))
        return graph.forward

    given = []
    monkeypatch.setattr(backends, "named_backend", {"npugraph_ex": backend}.get)
    assert_serves(backend="npugraph_ex")
    options, weights = given[0]
    assert (options["frozen_parameter"], options["clone_input"], options["clone_output"]) == (False, True, True)
    assert weights == 5 and options["capture_limit"] >= 2 * 60


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("is_torchair", [False, True])
def test_a_users_backend_with_frozen_weights_is_refused(is_frozen, is_torchair):
    config, spy = SimpleNamespace(frozen_parameter=is_frozen), Spy()
    config = SimpleNamespace(experimental_config=config) if is_torchair else config
    backend = partial(lambda *args, compiler_config: spy(*args), compiler_config=config)
    if is_frozen:
        with pytest.raises(rewriter.RewriteError, match="frozen_parameter"):
            assert_serves(backend=backend)
    else:
        assert_serves(backend=backend)
    assert bool(spy.graphs) != is_frozen


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_users_acl_graph_must_clone_its_results(mode):
    debug, spy = SimpleNamespace(aclgraph=SimpleNamespace(clone_input=True, enable_output_clone=False)), Spy()
    config = SimpleNamespace(mode=SimpleNamespace(value=mode), debug=debug)
    backend = partial(lambda *args, compiler_config: spy(*args), compiler_config=config)
    if mode == "reduce-overhead":
        with pytest.raises(rewriter.RewriteError, match="enable_output_clone"):
            assert_serves(backend=backend)
    else:
        assert_serves(backend=backend)
    assert bool(spy.graphs) == (mode == "max-autotune")
