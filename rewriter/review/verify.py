"""Checks every rewritten site, every compiled graph and the whole model against the error policy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rewriter.api import module_of, watching
from rewriter.capture.compiler import Compiled
from rewriter.capture.region import running_as_written
from rewriter.errors import RewriteError
from rewriter.options import AUTO, Options
from rewriter.review.accuracy import error, is_within_policy
from rewriter.review.lockstep import compare_sites, private_inputs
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
    settings = Options(platform, keep_graphs=True, intercept=checker.run_graph, **options)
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
        checker.faults.append(Fault("accumulation", "", "", "", "", *errors, 'backend="eager"'))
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
        if not self.is_checking or graph.rewritten is None:
            return graph(inputs)
        self._check_sites(region, graph, inputs)
        return self._check_backend(region, graph, inputs)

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

    def _check_backend(self, region: str, graph: Compiled, inputs: Sequence[Any]) -> Any:
        assert graph.log.graphs is not None
        captured, lowered = graph.log.graphs["captured"], graph.log.graphs["lowered"]

        def run(function: Callable[..., Any]) -> Any:
            with torch.random.fork_rng(devices=[]):
                return function(*private_inputs(captured, inputs))

        original = run(graph.captured)
        with HigherPrecision(original):
            exact = run(captured)
        forms: list[Callable[..., Any]] = [lowered, lambda *given: graph(given)]
        errors = [error(original, exact, original), *(error(run(form), exact, original) for form in forms)]
        is_right = is_within_policy(errors[2], max(errors[:2]))
        backend = graph.log.backend or "eager"
        self.graphs.append(GraphCheck(region, backend, errors[0], errors[1], errors[2], is_right))
        if not is_right:
            self.faults.append(Fault("backend", backend, "", region, "", errors[0], errors[2], 'backend="eager"'))
        return graph.captured(*inputs)  # for its writes to the real inputs, too
