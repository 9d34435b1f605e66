"""Optimizes a tiny configuration of every transformer class that diffusers exports, and prints a markdown table.

python tests/census.py [NAME...] [--jobs N | --ranks N] [--verbose]
"""

import argparse
import copy
import gc
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import torch
from census_models import ENTRIES, build, exported_classes
from helpers import error
from ranks import on_ranks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import rewriter
from rewriter import ops
from rewriter.errors import summary

TOLERANCE = 1e-4
# The ops that account for each kind of call.
EXPLAINED_BY = {
    "RMSNorm": ("rms_norm", "channel_rms_norm"),
    "attention": ("attention", "gated_linear_attention"),
}


@dataclass
class Row:
    name: str
    crash: str = ""
    counts: dict = field(default_factory=dict)
    near_misses: list = field(default_factory=list)
    breaks: list = field(default_factory=list)
    second_compiles: list = field(default_factory=list)
    unexplained: list = field(default_factory=list)
    error: float = 0.0
    split: int = 0  # blocks
    whole: list = field(default_factory=list)
    gathers: int = 0  # between the blocks

    @property
    def is_smooth(self):
        return not (self.crash or self.breaks or self.second_compiles)

    @property
    def is_sound(self):
        return not (self.crash or self.unexplained) and self.error < TOLERANCE


class EagerCalls(TorchFunctionMode):
    """Collects the RMS norms and attentions that a model runs, each with the path of its innermost module."""

    def __init__(self, model):
        super().__init__()
        self.model, self.stack, self.calls, self.entries = model, [], Counter(), Counter()
        self.weights = None  # the size of the latest softmax

    def run(self, inputs):
        with ExitStack() as undo, self:
            for path, module in self.model.named_modules():
                undo.enter_context(module.register_forward_pre_hook(lambda x, _, path=path: self._enter(x, path)))
                undo.enter_context(module.register_forward_hook(self._leave))
            return outputs(self.model, inputs)

    def _enter(self, module, path):
        self.stack.append(path)
        self.entries[path] += 1
        # A module that wraps a norm is not another one.
        if is_rms_norm(module) and sum(map(is_rms_norm, module.modules())) == 1:
            self.calls["RMSNorm", path] += 1

    def _leave(self, *_):
        self.stack.pop()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name == "softmax" and result.dim() >= 3:
            self.weights = result.numel()
        # A router has a softmax too, but multiplies no values by it.
        operands = [x.numel() for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        is_written_out = name in ("matmul", "__matmul__", "bmm", "einsum") and self.weights in operands
        if name == "scaled_dot_product_attention" or is_written_out:
            self.calls["attention", self.stack[-1]] += 1
            self.weights = None
        return result


def is_rms_norm(module):
    return bool(re.search("rms_?norm|T5LayerNorm", type(module).__name__, re.IGNORECASE))


def outputs(model, inputs):
    """A call may change its inputs, such as a cache."""
    return [x for x in tree_leaves(model(**copy.deepcopy(inputs))) if isinstance(x, torch.Tensor)]


def is_within(path, outer):
    return not outer or f"{path}.".startswith(f"{outer}.")


def unexplained(eager, report):
    """A site accounts for one call in each call of its region, within the innermost module that holds all its steps."""
    left = Counter(
        {call: n for call, n in eager.calls.items() if not any(is_within(call[1], x.module) for x in report.fallbacks)}
    )
    regions = {x.module for x in report.compiles}
    for site in sorted((*report.matches, *report.near_misses), key=lambda site: -len(site.module)):
        region = max((path for path in regions if is_within(site.module, path)), key=len, default="")
        for _ in range(eager.entries[region]):
            fitting = [
                (kind, path) for kind, path in +left if site.op in EXPLAINED_BY[kind] and is_within(path, site.module)
            ]
            if fitting:
                left[min(fitting, key=lambda call: len(call[1]))] -= 1
    return [f"{kind} in {path or 'the root'}" for kind, path in left.elements()]


def compiles_that_count(report):
    idle = {note.module for note in report.untouched if note.kind == "no match"}
    return [x for x in report.compiles if x.module not in idle]


def measure(name, parallel=False):
    model, (first, second) = build(name)
    eager = EagerCalls(model)
    expected = [*eager.run(first), *outputs(model, second)]
    if not expected or not all(x.isfinite().all() and x.any() for x in expected):
        raise ValueError("eager's outputs are missing, zero or not finite")
    rewriter.optimize(model, backend="eager", check=False, parallel=parallel)
    actual = outputs(model, first)
    at_first = rewriter.report(model)
    actual += outputs(model, second)
    report = rewriter.report(model)
    earlier, later = Counter(x.module for x in at_first.compiles), []
    for x in compiles_that_count(report):
        earlier[x.module] -= 1
        if earlier[x.module] < 0:
            later.append(f"{x.module}: {x.cause}")
    errors = torch.tensor([error(*pair) for pair in zip(actual, expected, strict=True)])
    return Row(
        name,
        counts=dict(report.counts),
        near_misses=[f"{x.op} in {x.module or 'the root'}: {x.reason}" for x in report.near_misses],
        breaks=[f"{x.module or 'the root'}: {x.kind}: {x.reason}" for x in report.fallbacks],
        second_compiles=later,
        unexplained=unexplained(eager, at_first),
        error=float(errors.max()),  # unlike Python's max, it keeps a NaN
        split=len(report.split),
        whole=[f"{x.op} in {x.module or 'the root'} at {Path(x.source).name}" for x in report.mixers],
        gathers=sum("result" in x.reason for x in report.collectives),
    )


def row_of(name, parallel=False):
    if name not in ENTRIES:
        return Row(name, crash="it has no entry in census_models.py")
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the row has what rewriter warns of
            return measure(name, parallel)
    except Exception as crash:
        return Row(name, crash=summary(crash))
    finally:
        torch.compiler.reset()


def table(rows, verbose):
    columns = [op for op in ops.__all__ if any(op in row.counts for row in rows)]
    titles = ["Class", *columns, "Near misses", "Graph breaks", "Compiles for a second size", "Error", "Unexplained"]
    yield line(titles)
    yield line(["---"] * len(titles))
    for row in rows:
        findings = {"near miss": row.near_misses, "break": row.breaks, "second compile": row.second_compiles}
        if row.crash:
            yield line([row.name, *[""] * (len(titles) - 3), row.crash.replace("|", "/"), ""])
            continue
        sites = (row.counts.get(op, "") for op in columns)
        yield line([row.name, *sites, *map(len, findings.values()), f"{row.error:.0e}", len(row.unexplained)])
        if verbose:
            for title, details in (findings | {"unexplained": row.unexplained}).items():
                # Blocks that differ only in their number have the same story.
                alike = Counter(re.sub(r"\.\d+(?=[.:]|$)", ".*", detail) for detail in details)
                yield from (f"    {title} ({count}x): {detail}" for detail, count in alike.items())


def table_of_splits(rows, verbose):
    yield line(titles := ["Class", "Split blocks", "Gathers", "Compiles for a second size", "Error"])
    yield line(["---"] * len(titles))
    for row in rows:
        yield line([row.name, row.split, row.gathers, len(row.second_compiles), row.crash or f"{row.error:.0e}"])
        for detail in (*row.breaks, *row.whole, *row.second_compiles) if verbose else ():
            yield f"    {detail}"
    yield f"\n{sum(row.split > 0 for row in rows)} of {len(rows)} are split."


def line(cells):
    return f"| {' | '.join(map(str, cells))} |"


def prepare_process():
    torch.set_num_threads(1)
    gc.set_threshold(200_000, 50, 1000)  # tracing makes millions of objects that stay alive


def rows_on_a_rank(names):
    prepare_process()
    return [announced_row_of(name, parallel=True) for name in names]


def announced_row_of(name, parallel=False):
    """The table's columns are known only at the end."""
    print(name, file=sys.stderr, flush=True)
    return row_of(name, parallel)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="a class, or a part of the names of several")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--ranks", type=int, help="split the tokens among so many gloo ranks")
    parser.add_argument("--verbose", action="store_true", help="print the reasons under each row")
    arguments = parser.parse_args()
    every, names = list(exported_classes()), []
    for wanted in arguments.names:
        found = [wanted] if wanted in every else [name for name in every if wanted.lower() in name.lower()]
        names += found or parser.error(f"diffusers exports no transformer class named like {wanted!r}")
    names = list(dict.fromkeys(names or every))
    if arguments.ranks:
        each = on_ranks(arguments.ranks, rows_on_a_rank, names, timeout=4 * 3600)
        rows = [max(alike, key=lambda row: (not row.is_sound, row.error)) for alike in zip(*each, strict=True)]
        print(*table_of_splits(rows, arguments.verbose), sep="\n")
        return 0 if all(row.is_sound for row in rows) else 1
    if arguments.jobs > 1:
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), prepare_process) as pool:
            rows = list(pool.map(announced_row_of, names))
    else:
        prepare_process()
        rows = list(map(announced_row_of, names))
    print(*table(rows, arguments.verbose), sep="\n")
    print(
        f"\n{sum(row.is_smooth for row in rows)} of {len(rows)} have no graph break and no compile for a second size."
    )
    return 0 if all(row.is_sound for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
