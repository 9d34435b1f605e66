"""Compares random programs, optimized with the check off, with eager and with float64.

    python tests/fuzz/differential.py FIRST_SEED COUNT

Every tenth program goes through `optimize`. The others go straight through the passes with fixed sizes, which is ten
times as fast.
"""

import argparse
import math
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
from programs import Writer
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

import rewriter
from rewriter._torch.tensors import fake_mode
from rewriter.compiler.manager import PassManager
from rewriter.compiler.tuner import Ranking
from rewriter.ir.edit import trace
from rewriter.ir.passes import run_passes
from rewriter.ir.unit import Unit
from rewriter.options import Options
from rewriter.plan.graph import Plan
from rewriter.platforms.registry import find_platform

NARROW = (torch.float16, torch.bfloat16, torch.float32)
PASSES = PassManager(Options("cpu"), find_platform("cpu")).passes(Ranking().rank)


class InFloat64(TorchFunctionMode):
    """Casts stay copies or no copies, as they were in eager, since a later write can tell."""

    def __init__(self, copies):
        super().__init__()
        self.copies = iter(copies)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = tree_map(lambda x: torch.float64 if any(x is y for y in NARROW) else x, (args, kwargs or {}))
        if func in (torch.Tensor.to, torch.Tensor.float):
            return args[0].to(args[1] if func is torch.Tensor.to else torch.float64, copy=next(self.copies))
        return func(*args, **kwargs)


class NotingCopies(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.copies, self.dtypes = [], set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.to, torch.Tensor.float):
            self.copies.append(result is not args[0])
        if torch.is_tensor(result) and result.dtype in NARROW:
            self.dtypes.add(result.dtype)
        return result


def observed(function, arguments):
    """What a caller can see: the results, and the arguments afterwards."""
    return [*function(*arguments), *arguments]


def through_optimize(function, arguments):
    module = type("Program", (nn.Module,), {"forward": lambda self, *args: function(*args)})()
    rewriter.optimize(module, backend="eager", check=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rewriter.RewriteWarning)
        results = observed(module, arguments)
    report = rewriter.report(module)
    rewriter.restore(module)
    failures = [note.reason for note in report.fallbacks if note.kind == "compile"]
    assert not failures, failures
    return results, report.counts


def through_the_passes(function, arguments):
    mode = fake_mode([])
    unit = Unit(trace(function, [mode.from_tensor(x[...], static_shapes=True) for x in arguments]), Plan(), {}, "")
    run_passes(unit, PASSES)
    return observed(unit.module, arguments), Counter(site.op for site in unit.plan.matches)


def complaint(actual, eager, exact, eps):
    """The accuracy policy, with room for what 64 numbers leave to chance, and for one rounding that has moved."""
    if (actual.dtype, actual.shape) != (eager.dtype, eager.shape):
        return f"{actual.dtype} {list(actual.shape)} instead of {eager.dtype} {list(eager.shape)}"
    actual, eager, exact = (x.to(torch.complex128) for x in (actual, eager, exact))
    known = eager.isfinite() & exact.isfinite()
    if not actual[known].isfinite().all():
        return "it is not finite where eager is"
    errors = [float((x - exact)[known].norm()) for x in (actual, eager)]
    allowed = 3 * errors[1] + max(2 * eps, 1e-5) * float(exact[known].norm())
    return f"its error is {errors[0]:.2e}, and eager's {errors[1]:.2e}" if errors[0] > allowed else None


@torch.no_grad()
def try_seed(seed):
    """What is wrong with the optimized program, if anything, and its sites. None if eager refuses the program."""
    program = Writer(seed).program()
    exec(compile(program.source, f"<program {seed}>", "exec"), scope := {"torch": torch, "F": F, "math": math})
    function, arguments = scope["program"], program.arguments()
    try:
        with NotingCopies() as noted:
            eager = observed(function, arguments)
        wide = program.arguments(torch.float64)
        with InFloat64(noted.copies):
            exact = observed(function, wide)
    except (RuntimeError, TypeError, AttributeError, IndexError):
        return None
    try:
        actual, sites = (through_the_passes if seed % 10 else through_optimize)(function, program.arguments())
    except Exception as error:
        return f"{error!r}\n{program.source}", Counter()
    complaints = []
    for results in zip(actual, eager, exact, strict=True):
        # A result may be as coarse as the roundings that it was made with, but no coarser.
        dtypes = [dtype for dtype in noted.dtypes if results[1].dtype in (dtype, torch.float16, torch.bfloat16)]
        complaints.append(complaint(*results, max((torch.finfo(dtype).eps for dtype in dtypes), default=0)))
    first = next(filter(None, complaints), None)
    return first and f"result {complaints.index(first)}: {first}; sites {dict(sites)}\n{program.source}", sites


def faults(first_seed, count, sites=None):
    """Each of `count` programs that eager runs, and whose optimized form is wrong."""
    seed = first_seed
    while count:
        if outcome := try_seed(seed):
            count -= 1
            (Counter() if sites is None else sites).update(outcome[1])
            if outcome[0]:
                yield seed, outcome[0]
        seed += 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    options, matched, wrong = parser.parse_args(), Counter(), 0
    for seed, fault in faults(options.first_seed, options.count, matched):
        wrong += 1
        print(f"seed {seed}: {fault}", flush=True)
    print(f"{wrong} of {options.count} programs were wrong. Sites: {dict(matched)}")
    raise SystemExit(bool(wrong))
