"""Runs small functions through rewriter and compares them with eager."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import rewriter

IS_OLDEST_TORCH = torch.__version__ < "2.8"  # which leaves the integers in closures and modules open from the start
newer_dynamo = pytest.mark.skipif(IS_OLDEST_TORCH, reason="this Dynamo traces the code otherwise")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Spy:
    """A backend that keeps the graphs it is given, and runs them as they are."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, example_inputs):
        self.graphs.append(graph)
        return graph.forward

    @property
    def nodes(self):
        return [node for graph in self.graphs for node in graph.graph.nodes]

    @property
    def operators(self):
        return {str(node.target).rpartition(".")[0] for node in self.nodes if node.op == "call_function"}

    @property
    def dtypes(self):
        values = tree_leaves([node.meta.get("val") for node in self.nodes])
        return {value.dtype for value in values if torch.is_tensor(value)}


def error(actual, expected):
    actual, expected = actual.cpu(), expected.cpu()  # an NPU has no float64
    wide = torch.promote_types(expected.dtype, torch.float64)
    return float((actual.to(wide) - expected.to(wide)).norm() / expected.to(wide).norm().clamp(min=1e-30))


def in_fp32(value):
    return tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x.clone(), value)


def assert_within_policy(actual, eager, exact=None):
    """fp32 is compared with eager; half precision with `exact`, beside eager's own error."""
    for new, old, precise in zip(*map(tree_leaves, (actual, eager, eager if exact is None else exact)), strict=True):
        assert (new.dtype, new.shape) == (old.dtype, old.shape)
        new, old, precise = new.cpu(), old.cpu(), precise.cpu()
        assert new[old.isfinite()].isfinite().all()
        new, old, precise = (x[old.isfinite()] for x in (new, old, precise))
        assert error(new, precise) <= max(1e-5, 1.5 * error(old, precise))


def rewrite(function, *args, backend="eager", strict=True, check=False, after=None, **options):
    """Checks that optimizing keeps the results and the effects on the arguments. Returns the report.

    The check of the first call is off, since it would hide a wrong rule.
    """
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    model = rewriter.optimize(Function(function), backend=backend, strict=strict, check=check, **options)
    actual, eager = model(*ours), function(*theirs)
    is_half = any(x.dtype in (torch.float16, torch.bfloat16) for x in tree_leaves(eager))
    assert_within_policy(actual, eager, function(*in_fp32(args)) if is_half else None)
    for new, old in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        torch.testing.assert_close(new, old, equal_nan=True)
    if after:
        after(model)
    report = rewriter.report(model)
    rewriter.restore(model)
    return report


def assert_matches(op, function, *args, **options):
    report = rewrite(function, *args, **options)
    assert (report.counts, report.near_misses) == ({op: 1}, [])
    return report


def assert_refuses(op, reason, function, *args, **options):
    """With `reason` None, the function is ordinary arithmetic and no near miss."""
    report = rewrite(function, *args, **options)
    assert op not in report.counts
    reasons = [miss.reason for miss in report.near_misses if miss.op == op]
    assert len(reasons) == (reason is not None), reasons
    assert all(reason in given for given in reasons), reasons
