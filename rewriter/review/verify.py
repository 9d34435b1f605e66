"""Checks every rewritten site, every compiled graph and the whole model against the error policy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewriter.api import module_of, watching
from rewriter.capture.compiled import Compiled
from rewriter.capture.region import running_as_written
from rewriter.engine.kernel import PLAIN
from rewriter.errors import RewriteError
from rewriter.options import AUTO, Culprit, Options
from rewriter.review.accuracy import FLOOR, error, is_within_policy
from rewriter.review.comparison import agree
from rewriter.review.lockstep import compare_sites
from rewriter.review.precision import HigherPrecision
from rewriter.review.report import build_report
from rewriter.review.verdict import Fault, GraphCheck, SiteCheck, Verification
from rewriter.trial import copied, leaving_no_trace


def verify(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    platform: str = AUTO,
    **options: Any,
) -> Verification:
    """Runs the model as `optimize` would with these options, and measures each error. The model stays as it was."""
    module = module_of(model)
    if any(x.is_meta for x in module.parameters()):
        raise RewriteError("verify needs real weights, and this model is on the meta device")
    checker = _Checker()
    settings = Options(platform, keep_graphs=True, intercept=checker.run_graph, **{**options, "check": False})
    settings.platform_for(module.parameters()).set_up(settings.target)

    def call() -> Any:
        """From the same inputs, buffers and random state each time."""
        own_args, own_kwargs = copied((args, kwargs or {}))
        with leaving_no_trace(module):
            return module(*own_args, **own_kwargs)

    with running_as_written():
        original = call()
        with HigherPrecision(original):
            exact = call()
    with watching(module, settings) as session:
        call()
        checker.is_checking = False
        rewritten = call()
    errors = error(original, exact, original), error(rewritten, exact, original)
    if not is_within_policy(errors[1], errors[0]):
        checker.faults.append(Fault("accumulation", "", "", "", "", *errors, checker.advice()))
    return Verification(
        checker.sites, checker.graphs, *errors, next(iter(checker.faults), None), build_report(session).fallbacks
    )


@dataclass
class _Checker:
    is_checking: bool = True
    sites: list[SiteCheck] = field(default_factory=list)
    graphs: list[GraphCheck] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def run_graph(self, region: str, graph: Compiled, inputs: Sequence[Any]) -> Any:
        if not self.is_checking or graph.rewrite is None:
            return graph(inputs)
        before = len(self.faults)
        self._check_sites(region, graph, inputs)
        return self._check_graph(region, graph, inputs, has_faulty_site=len(self.faults) > before)

    def _check_sites(self, region: str, graph: Compiled, inputs: Sequence[Any]) -> None:
        for site, errors in compare_sites(graph.log, inputs):
            module = ".".join(filter(None, [region, site.place.module]))
            is_right = is_within_policy(errors.kernel, errors.original)
            self.sites.append(SiteCheck(site.op, module, site.place.source, site.kernel, *errors, is_right))
            if not is_right:
                is_rule = not is_within_policy(errors.rule, errors.original)
                blame, name = ("rule", site.op) if is_rule else ("kernel", site.kernel)
                where = site.op, module, site.place.source
                self.faults.append(Fault(blame, name, *where, errors.original, errors.kernel, f'disable=["{name}"]'))

    def _check_graph(self, region: str, graph: Compiled, inputs: Sequence[Any], has_faulty_site: bool) -> Any:
        assert graph.rewrite
        replay, recipe = graph.replay(inputs), graph.rewrite.recipe
        reference = graph.reference(replay)
        forms: list[Callable[..., Any]] = [graph.rewrite.lowered, lambda *given: graph(given)]
        outcomes = [replay.run(form) for form in forms]
        lowered, compiled = map(reference.judge, outcomes)
        backend, errors = graph.log.backend or "eager", (compiled.original_error, compiled.error)
        is_right = lowered.is_right and compiled.is_right
        self.graphs.append(
            GraphCheck(region, backend, compiled.original_error, lowered.error, compiled.error, is_right)
        )
        if not lowered.is_right and not has_faulty_site and (culprit := recipe.first_at_fault(replay, reference)):
            self.faults.append(Fault(*culprit, "", region, "", lowered.original_error, lowered.error, _option(culprit)))
        elif not compiled.is_right and not agree(outcomes[1], outcomes[0], 1) and compiled.error > lowered.error:
            self.faults.append(Fault("backend", backend, "", region, "", *errors, 'backend="eager"'))
        elif not is_right and not has_faulty_site:
            self.faults.append(Fault("accumulation", "", "", region, "", *errors, self.advice()))
        return replay.settle_on(reference.outcome)

    def advice(self) -> str:
        """What to turn off first, when nothing in particular is at fault."""
        if any(graph.backend != "eager" for graph in self.graphs):
            return 'backend="eager"'
        worst = max(self.sites, key=lambda site: site.kernel_error / max(site.original_error, FLOOR), default=None)
        return f'disable=["{worst.op if worst.kernel == PLAIN else worst.kernel}"]' if worst else ""


def _option(culprit: Culprit) -> str:
    """A pass has no option of its own."""
    return "" if culprit.kind == "pass" else f'disable=["{culprit.name.rpartition(" ")[2]}"]'
