"""What a model has lost since an earlier report. Both reports are JSON, which any release may have written."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rewriter.plan.fallback import Kind, Trait
from rewriter.plan.graph import PLAIN
from rewriter.plan.precision import PRECISIONS

Data = Mapping[str, Any]


class Loss(NamedTuple):
    name: str
    then: int
    now: int
    why: str = ""

    def __str__(self) -> str:
        change = f"fell from {self.then} to {self.now} sites"
        change = change if self.now < self.then else f"rose from {self.then} to {self.now}"
        return f"{self.name} {change}{self.why and f': {self.why}'}"


def losses(earlier: Data, report: Data) -> list[Loss]:
    """A choice that was only a matter of speed is no loss, since the next timing may undo it."""
    then = _without_regions_that_gave_way(earlier, report)
    counts = [Loss(op, count, report["counts"].get(op, 0)) for op, count in then["counts"].items()]
    return [
        *(loss for loss in counts if loss.now < loss.then),
        *_fusions(then, report),
        *_kernels(then, report),
        *_fallbacks(then, report),
    ]


def _without_regions_that_gave_way(earlier: Data, report: Data) -> Data:
    slower = [x for x in report["fallbacks"] if x["kind"] in (Kind.SLOWER, Kind.NO_GAIN) and not report["precision"]]
    regions = {(x["component"], x["module"] and f"{x['module']}.") for x in slower}

    def is_in_one(site: Data) -> bool:
        return any(
            site.get("component", "") == name and f"{site['module']}.".startswith(path) for name, path in regions
        )

    gone = Counter(site["op"] for site in earlier.get("matches", ()) if is_in_one(site))
    lists = {key: [x for x in earlier.get(key, ()) if not is_in_one(x)] for key in ("matches", "tuned", "fusions")}
    return {**earlier, **lists, "counts": Counter(earlier["counts"]) - gone}


def _fusions(then: Data, now: Data) -> Iterator[Loss]:
    before, after = (Counter(x["op"] for x in each["fusions"]) for each in (then, now))
    passed_then, passed_now = (
        Counter(name for site in each["matches"] for name in site.get("passed_over", ())) for each in (then, now)
    )
    larger_has_won = any(passed_then[op] > passed_now[op] for op in after - before)
    for op, missing in (before - after).items():
        if passed_now[op] - passed_then[op] < missing and not larger_has_won:
            kernels = {x["kernel"] for x in then["fusions"] if x["op"] == op}
            yield Loss(f"the fusion {op}", before[op], after[op], _why(now["matches"], kernels))


def _kernels(then: Data, now: Data) -> Iterator[Loss]:
    """A site that has gone does not count here, nor one that a fusion or a precision has taken."""
    better = {*PRECISIONS, *(x["kernel"] for x in now["fusions"])}
    for (op, kernel), count in Counter((x["op"], x["kernel"]) for x in (*then["matches"], *then["tuned"])).items():
        before, after = ([x for x in (*each["matches"], *each["tuned"]) if x["op"] == op] for each in (then, now))
        newly = better - {x["kernel"] for x in before}
        fallen = [x for x in after if kernel not in (x["kernel"], *x["passed_over"], *x["seconds"])]
        fallen = [x for x in fallen if x["kernel"] not in newly]
        if kernel != PLAIN and len(after) - len(fallen) + max(len(before) - len(after), 0) < count:
            yield Loss(f"{op} on {kernel}", count, sum(x["kernel"] == kernel for x in after), _why(fallen, [kernel]))


def _why(sites: list[Data], kernels: Any) -> str:
    reasons = (why for x in sites for name, why in x["declined"].items() if name in kernels)
    return next(reasons, "")


def _fallbacks(then: Data, now: Data) -> Iterator[Loss]:
    def regions(report: Data) -> Counter[str]:
        return Counter(kind for kind, *_ in {(x["kind"], x["module"], x.get("component")) for x in report["fallbacks"]})

    before, after = regions(then) if "fallbacks" in then else regions(now), regions(now)
    known = {x["reason"] for x in then.get("fallbacks", ())}
    for kind in (kind for kind in after - before if Trait.LOSS in Kind(kind).traits):
        reasons = sorted((x["reason"] for x in now["fallbacks"] if x["kind"] == kind), key=known.__contains__)
        yield Loss(f"the count of regions with the fallback '{kind}'", before[kind], after[kind], reasons[0])
    broken = then.get("pieces", {}).keys() & now["pieces"].keys()
    pieces = [sum(each["pieces"][region] for region in broken) for each in (then, now)]
    if pieces[0] < pieces[1]:
        yield Loss("the count of pieces between graph breaks", pieces[0], pieces[1])
