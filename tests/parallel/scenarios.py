"""What test_on_two_ranks.py runs on each rank, one after the other in one pair of processes."""

import copy
import io
import os
import signal
import threading
import time
import traceback
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from blocks import WIDTH, Block, Model, tokens
from helpers import error
from torch.distributed.device_mesh import init_device_mesh

import rewriter
from rewriter import ops
from rewriter.extend import Kernel

SCENARIOS = {}


def scenario(function):
    return SCENARIOS.setdefault(function.__name__, function)


def run_all(folder, names):
    """Each rank has a cache of its own, as on several machines."""
    os.environ["REWRITER_CACHE_DIR"] = f"{folder}/cache{dist.get_rank()}"
    warnings.simplefilter("error", rewriter.RewriteWarning)
    outcomes = {}
    for name in names:
        try:
            outcomes[name] = SCENARIOS[name](dist.get_rank(), folder)
        except BaseException:
            outcomes[name] = traceback.format_exc()
    return outcomes


def pair(model=None, **options):
    model = model or Model()
    return copy.deepcopy(model), rewriter.optimize(model, **{"backend": "eager", "parallel": True} | options)


def assert_right(model, original, *args, **kwargs):
    result = model(*args, **kwargs)
    assert type(result) is torch.Tensor
    assert error(result, original(*args, **kwargs)) < 1e-5
    assert_alike(result.tolist())


def assert_alike(thing):
    dist.all_gather_object(each := [None] * dist.get_world_size(), thing)
    assert each[0] == each[-1]


def gathers(model):
    return [x for x in rewriter.report(model).collectives if x.op == "all_gather"]


@scenario
def any_length_costs_one_compile_and_one_gather(rank, folder):
    original, model = pair(backend="auto", strict=True)
    for count in (11, 64, 2, 3):
        assert_right(model, original, tokens(count))
        assert [x.module for x in gathers(model)] == ["blocks.2"]
    report = rewriter.report(model)
    assert (report.ranks, report.split, report.unchecked) == (2, ["blocks.0", "blocks.1", "blocks.2"], [])
    assert [(x.module, x.cause) for x in report.compiles if x.module != "head"] == [
        ("blocks.0", "it was the first call")
    ]
    assert [x.bytes for x in report.collectives if x.op == "all_to_all"] == [2 * 2 * WIDTH * 4 // 2] * 12
    rewriter.save(model, path := f"{folder}/model{rank}.rw")
    dist.barrier()
    loaded = rewriter.load(Model(), path.replace("model1", "model0"), max_compiles=0, strict=True)
    assert_right(loaded, original, tokens(9))
    assert len(rewriter.report(loaded).split) == 3


@scenario
def the_models_own_code_sees_whole_tensors(rank, folder):
    original, model = pair()
    seen = {original: [], model: []}
    for each in seen:
        each.blocks[0].register_forward_hook(lambda _, args, out: out.cumsum(1))
        each.blocks[1].register_forward_hook(lambda _, args, out, each=each: seen[each].append(out))
        each.blocks[2].register_forward_pre_hook(lambda _, args: args[0].__setitem__((slice(None), 3), 0))
    for count in (11, 12):
        assert_right(model, original, tokens(count))
        assert_right(model, original, tokens(count), residual=tokens(count, seed=1))
    torch.testing.assert_close(seen[model], seen[original])
    assert {type(x) for x in seen[model]} == {torch.Tensor}
    assert all("blocks.py" in x.source or "scenarios.py" in x.source for x in gathers(model))


@scenario
def one_rank_alone_may_look(rank, folder):
    original, model = pair()
    model(tokens())
    seen = {original: [], model: []}
    for each in seen if rank == 0 else ():
        each.blocks[1].register_forward_hook(lambda _, args, out, each=each: seen[each].append(args[0].sum(1)))
        each.blocks[1].register_forward_hook(lambda _, args, out, each=each: seen[each].append(out))
    assert_right(model, original, tokens(seed=2))
    torch.testing.assert_close(seen[model], seen[original])
    assert len(seen[model]) == (2 if rank == 0 else 0)


@scenario
def a_block_by_itself_a_mesh_and_copies(rank, folder):
    original, model = pair(parallel=init_device_mesh("cpu", (2,)))
    assert_right(model.blocks[0], original.blocks[0], tokens())
    assert_right(model.forward, original, tokens())
    assert_right(twin := copy.deepcopy(model), original, tokens())
    assert len(rewriter.report(twin).split) == 3
    torch.save(model, file := io.BytesIO())
    if rank == 0:  # none of these may wait for the other rank
        alone = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert error(alone(tokens()), original(tokens())) < 1e-5
        assert rewriter.report(alone).ranks == 1
        assert rewriter.find_matches(model, (tokens(),), ranks=4).ranks == 4
        assert rewriter.find_matches(model, (tokens(),)).split == []
        assert torch.equal(rewriter.restore(model)(tokens()), original(tokens()))
    one, _ = dist.new_subgroups(1)
    original, model = pair(parallel=one)
    assert error(model(tokens(seed=rank)), original(tokens(seed=rank))) < 1e-5
    assert rewriter.report(model).ranks == 1


@scenario
def different_inputs_are_an_error_on_that_call(rank, folder):
    original, model = pair()
    model(tokens(300))
    one_bit, swapped = tokens(300), tokens(300).roll(rank, 1)
    one_bit.view(torch.int32)[1, 200, 5] ^= rank
    for x in (tokens(300, seed=rank), tokens(300 + rank), one_bit, swapped):
        with pytest.raises(rewriter.RewriteError, match="different inputs: x differs"):
            model(x)
    assert_right(model, original, tokens())


@scenario
def different_weights_and_noise_are_errors(rank, folder):
    original, model = pair()
    model(tokens())
    hook = model.blocks[1].register_forward_hook(lambda _, args, out: out + torch.randn_like(out))
    torch.manual_seed(rank)
    with pytest.raises(rewriter.RewriteError, match=r"an input of blocks\.2 differs between ranks 0 and 1"):
        model(tokens())
    hook.remove()
    assert_right(model, original, tokens())
    (weight := model.blocks[1].q.weight).data.add_(1e-3 * rank)
    with pytest.raises(rewriter.RewriteError, match=r"different weights in blocks\.1"):
        model(tokens())
    dist.broadcast(weight.data, 0)
    assert_right(model, original, tokens())


@scenario
def different_attributes_never_give_a_mixture(rank, folder):
    original, model = pair(Model(mix=lambda block, x: x * block.strength + block.noise))
    for block in (*original.blocks, *model.blocks):
        block.strength, block.noise = 0.5, tokens(1, 1, seed=rank)
    with pytest.raises(rewriter.RewriteError, match=r"an input of blocks\.0 differs"):
        model(tokens())
    for block in (*original.blocks, *model.blocks):
        block.strength, block.noise = 0.5 + 9 * rank, tokens(1, 1)
    with (
        pytest.warns(rewriter.RewriteWarning, match="different numbers"),
        pytest.raises(rewriter.RewriteError, match="the output differs"),
    ):
        model(tokens())


@scenario
def a_rank_with_a_slightly_other_strength_keeps_its_own_result(rank, folder):
    original, model = pair(Model(mix=lambda block, x: x * block.strength))
    for block in (*original.blocks, *model.blocks):
        block.strength = 0.5 + 0.01 * rank
    with pytest.warns(rewriter.RewriteWarning, match="different numbers"):
        assert error(model(tokens()), original(tokens())) < 1e-5


@dataclass(slots=True)
class Request:
    x: torch.Tensor


class Caching(Model):
    """As a step cache does, it reads what the call before has kept."""

    earlier = 0

    def forward(self, request):
        x = self.blocks[0](request.x + 0 * self.earlier)
        self.earlier = x
        return self.blocks[2](self.blocks[1](x))


@scenario
def what_a_model_keeps_outlives_a_failure(rank, folder):
    original, model = pair(Caching())
    assert_right(model, original, Request(tokens()))
    with pytest.raises(rewriter.RewriteError, match="request differs"):
        model(Request(tokens(seed=rank)))
    hook = model.blocks[2].register_forward_pre_hook(lambda *_: (1 / (1 - rank), None)[1])
    with pytest.raises(ZeroDivisionError if rank else rewriter.RewriteError):
        model(Request(tokens()))
    hook.remove()
    assert_right(model, original, Request(tokens()))


@scenario
def a_group_without_the_hosts_gets_its_own(rank, folder):
    group = dist.new_group([0, 1], backend="cuda:gloo")
    dist.new_group([0])  # so that the ranks are in different numbers of groups
    original, model = pair(parallel=group)
    assert_right(model, original, tokens())
    assert len(rewriter.report(model).split) == 3


@scenario
def a_failure_on_one_rank_ends_the_call_on_all(rank, folder):
    is_armed = False

    def fail(*args):
        if is_armed and rank == 1:
            raise ZeroDivisionError("it broke")

    def failing_in_the_middle(graph, inputs):
        attention = next(x for x in graph.graph.nodes if "attention" in str(x.target))
        with graph.graph.inserting_before(attention):
            graph.graph.call_function(lambda: fail())
        graph.recompile()
        return graph.forward

    original, model = pair(backend=failing_in_the_middle)
    assert_right(model, original, tokens())
    hooks = [model.register_forward_pre_hook, model.blocks[1].register_forward_pre_hook, model.register_forward_hook]
    for other, register in [(model, None), *((None, register) for register in hooks)]:
        handle, is_armed = register and register(fail), True
        with pytest.raises(ZeroDivisionError if rank else rewriter.RewriteError, match="it broke"):
            (other or model)(tokens())
        is_armed = False
        assert_right(model, original, tokens())
        if handle:
            handle.remove()


@scenario
def a_time_limit_that_strikes_in_a_wait_ends_the_call_on_all(rank, folder):
    def too_late(*args):
        raise TimeoutError("too late")

    def dawdle(*args):
        signal.setitimer(signal.ITIMER_REAL, 0.2) if rank == 0 else time.sleep(1)

    original, model = pair()
    model(tokens())
    signal.signal(signal.SIGALRM, too_late)
    hook = model.blocks[1].register_forward_pre_hook(dawdle)
    with pytest.raises(rewriter.RewriteError if rank else TimeoutError, match="too late"):
        model(tokens())
    hook.remove()
    assert_right(model, original, tokens())


@scenario
def a_fallback_on_one_rank_is_one_on_all(rank, folder):
    def only_on_the_first(graph, inputs):
        return graph.forward if rank == 0 else 1 / 0

    original, model = pair(backend=only_on_the_first)
    with pytest.warns(rewriter.RewriteWarning, match="compiling failed" if rank else "rank 1 has not split it"):
        assert_right(model, original, tokens())
    assert_right(model, original, tokens(12))
    report = rewriter.report(model)
    assert (report.split, len(report.as_written)) == ([], 3)


@scenario
def a_kernel_that_is_wrong_on_one_rank_is_left_out_on_all(rank, folder):
    kernel = Kernel("off_on_one", ops.rms_norm, lambda x, weight, eps: ops.rms_norm.plain(x, weight, eps) + rank)
    original, model = pair(kernels={"rms_norm": kernel})
    with pytest.warns(rewriter.RewriteWarning, match="off_on_one is left out"):
        assert_right(model, original, tokens())
    report = rewriter.report(model)
    assert len(report.split) == 3
    assert {x.kernel for x in report.matches if x.op == "rms_norm"} == {"plain"}


@scenario
def ranks_make_one_choice_under_a_budget(rank, folder):
    x = tokens(80) * torch.linspace(0.1, 9, 80)[:, None]
    original, model = pair(Model(depth=2), precision="int8", max_error=0.0015)
    first = model(x)
    assert 1e-5 < error(first, original(x)) < 0.0015
    assert torch.equal(model(x), first)
    report = rewriter.report(model)
    assert len(report.split) == 2
    assert {x.dtype for x in report.precision} == {"int8", "float32"}
    assert_alike((first.tolist(), [(x.module, x.dtype, x.error) for x in report.precision]))


@scenario
def threads_take_turns_and_training_is_left_alone(rank, folder):
    original, model = pair()
    results = []

    def call():
        with torch.no_grad():
            results.append(model(tokens()))

    threads = [threading.Thread(target=call) for _ in range(3)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    torch.testing.assert_close(results, [original(tokens())] * 3)
    with torch.enable_grad(), pytest.warns(rewriter.RewriteWarning, match="gradients"):
        assert torch.equal(model(tokens(seed=rank)), original(tokens(seed=rank)))
    model.blocks.requires_grad_(False)
    with torch.enable_grad(), pytest.warns(rewriter.RewriteWarning, match="have different inputs"):
        assert error(model(tokens(seed=rank)).detach(), original(tokens(seed=rank)).detach()) < 1e-5


class Remembering(Block):
    def forward(self, x):
        self.given, self.made = x, super().forward(x)
        return self.made


@scenario
def a_block_may_keep_what_it_is_given_and_a_compiled_function_may_read_it(rank, folder):
    original, model = pair(Model(Remembering))
    double = torch.compile(lambda x: x.flip(1) * 2, backend="eager")
    original.blocks[0].register_forward_hook(lambda _, args, out: out.flip(1) * 2)
    model.blocks[0].register_forward_hook(lambda _, args, out: double(out))
    for seed in range(3):
        assert_right(model, original, tokens(seed=seed))
        for ours, theirs in zip(model.blocks, original.blocks, strict=True):
            torch.testing.assert_close((ours.given, ours.made), (theirs.given, theirs.made))
