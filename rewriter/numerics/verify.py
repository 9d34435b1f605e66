"""Checks every rewritten site and every compiled graph of one call against the error policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewriter.numerics.bisection import Culprit, approximations
from rewriter.numerics.check import Compiled
from rewriter.numerics.lockstep import compare_sites
from rewriter.numerics.tolerance import FLOOR, TOLERANCE
from rewriter.plan.graph import NO_BACKEND, PLAIN, Site
from rewriter.reports.report import Report
from rewriter.reports.verification import Fault, GraphCheck, SiteCheck, Verification


@dataclass
class Checker:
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
        assert graph.snapshots
        for site, errors in compare_sites(graph.plan, graph.snapshots, inputs):
            module = ".".join(filter(None, [region, site.place.module]))
            is_right = TOLERANCE.allows(errors.kernel, errors.original)
            self.sites.append(SiteCheck(site.op, module, site.place.source, site.kernel, *errors, is_right))
            if not is_right:
                is_rule = not TOLERANCE.allows(errors.rule, errors.original)
                blame, name = ("rule", site.op) if is_rule else ("kernel", _wrong_kernel(site, graph, inputs))
                where = site.op, module, site.place.source
                self.faults.append(Fault(blame, name, *where, errors.original, errors.kernel, f'disable=["{name}"]'))

    def _check_graph(self, region: str, graph: Compiled, inputs: Sequence[Any], has_faulty_site: bool) -> Any:
        assert graph.rewrite and graph.rewrite.bisection and graph.rewrite.lowered
        replay, search = graph.replay(inputs), graph.rewrite.bisection.first_at_fault
        reference = graph.reference(replay)
        forms: list[Callable[..., Any]] = [graph.rewrite.lowered, lambda *given: graph(given)]
        outcomes = [replay.run(form) for form in forms]
        lowered, compiled = map(reference.judge, outcomes)
        backend, errors = graph.plan.backend or NO_BACKEND, (compiled.original_error, compiled.error)
        is_right = lowered.is_right and compiled.is_right
        self.graphs.append(
            GraphCheck(region, backend, compiled.original_error, lowered.error, compiled.error, is_right)
        )
        is_the_backends = compiled.error > lowered.error and not TOLERANCE.agree(outcomes[1].seen, outcomes[0].seen)
        is_unexplained = not lowered.is_right and not has_faulty_site
        if is_unexplained and (culprit := search(replay, reference, approximations(graph.plan))):
            self.faults.append(Fault(*culprit, "", region, "", lowered.original_error, lowered.error, _option(culprit)))
        elif not compiled.is_right and is_the_backends:
            self.faults.append(Fault("backend", backend, "", region, "", *errors, 'backend="eager"'))
        elif not is_right and not has_faulty_site:
            self.faults.append(Fault("accumulation", "", "", region, "", *errors, self.advice()))
        return reference.outcome.settle()

    def verdict(self, original_error: float, error: float, report: Report, in_eight_bits: float | None) -> Verification:
        """The errors are those of the whole model. The last is against the original, as `max_error` is."""
        if not TOLERANCE.allows(error, original_error):
            self.faults.append(Fault("accumulation", "", "", "", "", original_error, error, self.advice()))
        most = report.budget[0].max_error if report.budget else 1
        if in_eight_bits is not None and not in_eight_bits <= most:
            self.faults.append(Fault("precision", "", "", "", "", most, in_eight_bits, "precision=None"))
        errors, fault = (original_error, error), next(iter(self.faults), None)
        return Verification(self.sites, self.graphs, *errors, fault, report.fallbacks, report.precision, in_eight_bits)

    def advice(self) -> str:
        """What to turn off first, when nothing in particular is at fault."""
        if any(graph.backend != NO_BACKEND for graph in self.graphs):
            return 'backend="eager"'
        worst = max(self.sites, key=lambda site: site.kernel_error / max(site.original_error, FLOOR), default=None)
        return f'disable=["{worst.op if worst.kernel == PLAIN else worst.kernel}"]' if worst else ""


def _wrong_kernel(site: Site, graph: Compiled, inputs: Sequence[Any]) -> str:
    """The site's own, or one that runs an op inside it."""
    kernels = [name for name in (site.kernel, *site.inner_kernels) if name != PLAIN] or [PLAIN]
    if len(set(kernels)) == 1 or not (graph.rewrite and graph.rewrite.bisection):
        return kernels[0]
    replay = graph.replay(inputs)
    culprit = graph.rewrite.bisection.first_at_fault(replay, graph.reference(replay), ())
    replay.rewind()
    return culprit.name if culprit and culprit.name in kernels else kernels[0]


def _option(culprit: Culprit) -> str:
    return f'disable=["{culprit.name.rpartition(" ")[2]}"]'
