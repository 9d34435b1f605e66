"""What Dynamo's bytecode calls in a graph's place."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rewriter._torch.dispatch import without_function_overrides
from rewriter.cache.artifact import Artifact
from rewriter.frontend.call import Call, current_call
from rewriter.frontend.failures import TracedAhead
from rewriter.frontend.glue import Piece, unrecorded
from rewriter.frontend.to_aten import Inputs
from rewriter.numerics.bisection import CompileAgain, Faulty, left_out
from rewriter.numerics.check import Compiled
from rewriter.ops.links import current_link
from rewriter.parallel.hollow import lazy_again
from rewriter.parallel.lazy import gather_all
from rewriter.parallel.team import current_team
from rewriter.plan.fallback import Fallback, Kind
from rewriter.timing.tuned_range import Outgrown


def runner(artifact: Artifact, inputs: Inputs, traced: Call, has_overrides: bool) -> Callable[..., Any]:
    """Dynamo may keep the result for as long as the process lives, so it does not hold the model."""
    graph, options = artifact.graph, traced.context.options
    may_grow = graph.tuned_range is not None and graph.suits(traced.size)  # if not, no better one could be had
    is_direct = not (options.intercept or options.precision or options.rank_count > 1)
    source = traced.source()
    is_new = artifact in traced.to_store

    def run(*captured: Any) -> Any:
        call, given = current_call.get(None), inputs.of(captured)
        if current_team.get():
            given = lazy_again(tuple(given))
            if not (call and call.turn and graph.plan.split):
                gather_all(given, source)
        if (
            call is None or call.context.options is not options
        ):  # under the user's `torch._dynamo.run`, Dynamo takes anyone's trace
            return graph.captured(*given)
        call.graphs += (graph,)
        if is_new and not artifact.has_passed:  # its first call may have been interrupted
            call.to_store += (artifact,)
        if call.is_ahead:
            raise TracedAhead
        if may_grow:
            _note_size(call, artifact, given)
        try:
            return graph(given) if is_direct else _run_with_switches(call, graph, given, source)
        except CompileAgain as failure:
            _note_failure(call, artifact, failure)
            if not call.in_pieces:
                raise
        return graph.captured(*given)  # the pieces before this one have run, so the call cannot start again

    def without_overrides(*captured: Any) -> Any:
        with without_function_overrides():
            return run(*captured)

    plain = without_overrides if has_overrides else run
    if traced.is_block and not traced.in_pieces:
        return plain
    assert traced.tracing
    return partial(_recorded, plain, Piece(traced.tracing.captured[-1], graph.plan))


def _recorded(run: Callable[..., Any], piece: Piece, *captured: Any) -> Any:
    """The graph may hold a part of a site whose rest is in the code around it, as a bare norm does."""
    if (call := current_call.get(None)) is None or call.recording is None:
        return run(*captured)
    with unrecorded():
        result = run(*captured)
        call.recording.note_piece(piece, lazy_again(captured), result)
    return result


def _note_size(call: Call, artifact: Artifact, inputs: Sequence[Any]) -> None:
    """Raises Outgrown if the call can start again with a graph that suits its size."""
    if tuned_range := artifact.graph.tuned_range:
        if tuned_range.is_outgrown_by(call.size):
            gather_all(inputs)
        if tuned_range.note(call.size, inputs):
            call.to_store += (artifact,)
        if tuned_range.limit and call.size >= tuned_range.limit and call.tracer.may_trace(call):
            call.outgrown = tuned_range.limit
            if not call.in_pieces:
                raise Outgrown


def _note_failure(call: Call, artifact: Artifact, failure: CompileAgain) -> None:
    if isinstance(failure, Faulty):
        call.context.faults[failure.culprit] = failure.fault
        call.outdated = left_out(failure.culprit, failure.fault).reason
    else:
        call.context.cache.drop(artifact)
        call.outdated = f"its stored code is not used, because {failure}"
        call.fallbacks += (Fallback(Kind.STALE, call.outdated),)


def _run_with_switches(call: Call, graph: Compiled, inputs: Sequence[Any], source: str) -> Any:
    run = partial(_run, call, graph, source)
    if (switches := call.context.switches) and graph.plan.precision:
        return switches.run(call.path, call.module, call.graphs, inputs, run)
    return run(*inputs)


def _run(call: Call, graph: Compiled, source: str, *inputs: Any) -> Any:
    if intercept := call.context.options.intercept:
        return intercept(call.path, graph, inputs)
    if not graph.plan.split:
        return graph(inputs)
    if call.turn and not current_link.get():  # under a link it is replayed, which the other ranks know nothing of
        return call.turn.run(graph, inputs, source)
    gather_all(inputs)
    return graph(inputs)
