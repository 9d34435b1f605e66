"""When a result is close enough: the one rule that the check, the tuner, `verify`, `doctor` and the exports share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter._torch import pytree
from rewriter.plan.precision import ALLOWED_RATIO, FLOOR

_ON_THE_HOST = 1 << 18  # numbers in a slice
_PARTS_ON_A_DEVICE = 16  # the work on one then takes about as much memory as the tensor
_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_LEAST_IN_FP32 = 1e-8  # a norm; below it, the squares of small differences would vanish


class Judgement(NamedTuple):
    is_right: bool
    error: float
    original_error: float
    why_not_exact: str = ""  # if so, the error is against the original

    def __str__(self) -> str:
        if self.why_not_exact:
            return f"a difference of {self.error:.1e}, over the one rounding that is allowed as {self.why_not_exact}"
        return f"an error of {self.error:.1e}, where the original has {self.original_error:.1e}"


@dataclass(frozen=True)
class Tolerance:
    """A result is right if it differs from the original by roundings, or has little more error than the original."""

    roundings: int = 1
    outlier_rows: float = 0.0  # the share of the rows, the worst first, that do not count

    def agree(self, new: Any, old: Any) -> bool:
        news, olds = pytree.tree_leaves(new), pytree.tree_leaves(old)
        pairs = ((x, y) for x, y in zip(news, olds, strict=True) if isinstance(y, Tensor))
        return _are_alike(news, olds) and all(error(x, y) <= self.roundings * _rounding(y.dtype) for x, y in pairs)

    def allows(self, new_error: float, old_error: float, count: float = math.inf) -> bool:
        """The errors are of `count` numbers. Those of a few are no steady measure, and get more room."""
        return new_error <= max(FLOOR, ALLOWED_RATIO * (1 + 8 / math.sqrt(count or 1)) * old_error)

    def judge(self, new: Any, old: Any, exact: Any) -> Judgement:
        """Gives the errors of the worst tensor. `exact` is `old` in higher precision, or a reason why there is none."""
        trees = [pytree.tree_leaves(results) for results in (new, old, exact)]
        if not _are_alike(trees[0], trees[1]):
            return Judgement(False, math.inf, 0.0)
        if isinstance(exact, str):
            return Judgement(self.agree(new, old), error(new, old), 0.0, exact)
        judgements = [self._judge(*triple) for triple in zip(*trees, strict=True) if isinstance(triple[1], Tensor)]
        return max(judgements, key=lambda x: (not x.is_right, x.error), default=Judgement(True, 0.0, 0.0))

    def _judge(self, new: Tensor, old: Tensor, exact: Tensor) -> Judgement:
        width = new.size(-1) if new.dim() > 1 else 1
        if self.outlier_rows and width and new.numel() >= 2 * width:
            new, old, exact = (x.cpu().reshape(-1, width) for x in (new, old, exact))
            distances = (new.to(torch.complex64) - exact.to(torch.complex64)).abs().nan_to_num(0).sum(1)
            kept = distances.argsort()[: -math.ceil(self.outlier_rows * len(distances))]
            new, old, exact = new[kept], old[kept], exact[kept]
        errors = error(new, exact, old), error(old, exact, old)
        return Judgement(self.allows(*errors, old.numel()) or self.agree(new, old), *errors)


TOLERANCE = Tolerance()
WITH_NEAR_TIES = Tolerance(outlier_rows=0.05)  # for a graph that decides, as a router does: a tie may fall either way


def _rounding(dtype: torch.dtype) -> float:
    return max(FLOOR, torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


def _are_alike(news: Sequence[Any], olds: Sequence[Any]) -> bool:
    def kind(x: Any) -> Any:
        return (x.shape, x.dtype) if isinstance(x, Tensor) else x if isinstance(x, int) else type(x)

    return list(map(kind, news)) == list(map(kind, olds))


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def tensors_in(output: Any, depth: int = 3) -> list[Tensor]:
    """It looks inside dataclasses, and inside other objects too if there is nothing else."""
    found = _tensors(output)
    for leaf in pytree.tree_leaves(output) if depth else ():
        if not isinstance(leaf, Tensor) and (is_dataclass(leaf) or not _tensors(output)):
            found += tensors_in(list(getattr(leaf, "__dict__", {}).values()), depth - 1)
    return found


def error(actual: Any, exact: Any, original: Any = None) -> float:
    """The largest relative L2 error of any tensor, wherever `exact` and `original` are finite.

    It is infinite if they agree on an infinity that `actual` lacks.
    """
    trees = [_tensors(actual), _tensors(exact), _tensors(exact if original is None else original)]
    if len({len(tree) for tree in trees}) > 1:
        return math.inf
    return max((_error(*tensors) for tensors in zip(*trees, strict=True)), default=0.0)


def _error(actual: Tensor, exact: Tensor, original: Tensor) -> float:
    if actual.shape != exact.shape:
        return math.inf
    tensors, difference, size = (actual, exact, original), 0.0, 0.0
    stays = actual.numel() > _ON_THE_HOST and not actual.is_cpu
    stays = stays and all(x.device == actual.device and x.dtype in _NARROW for x in tensors)
    dense = (x.detach() if x.layout == torch.strided else x.detach().to_dense() for x in tensors)
    most = actual.numel() // _PARTS_ON_A_DEVICE if stays else _ON_THE_HOST
    for parts in zip(*(_slices(x, most) for x in dense), strict=True):
        # Some devices have no fp64, so a slice that fp32 cannot settle goes to the host.
        norms = _norms(*(x.float() for x in parts)) if stays else None
        if not (norms and math.isfinite(sum(norms)) and norms[1] > _LEAST_IN_FP32):
            norms = _norms(*(x.cpu().to(torch.complex128 if x.is_complex() else torch.float64) for x in parts))
        difference, size = math.hypot(difference, norms[0]), math.hypot(size, norms[1])
    return math.inf if math.isnan(difference) else difference / (size or 1)


def _norms(actual: Tensor, exact: Tensor, original: Tensor) -> tuple[float, float]:
    """Those of the difference and of `exact`."""
    if (exact.isinf() & (exact == original) & (actual != exact)).any():  # one that is meant, as in masked scores
        return math.inf, 1.0
    known, difference = exact.isfinite() & original.isfinite(), actual - exact
    known &= ~(_is_fill(torch.where(known, original, 0)) & (difference.abs() <= 0.01 * exact.abs()))
    return float(torch.where(known, difference, 0).norm()), float(torch.where(known, exact, 0).norm())


def _is_fill(x: Tensor) -> Tensor:
    """A huge value that is repeated, such as -1e9, would drown the error of everything else."""
    sizes = x.abs()
    is_largest = sizes == sizes.max().clamp(min=1e4) if len(x) else sizes > 0
    return is_largest & (is_largest.sum() > 1)


def _slices(x: Tensor, most: int) -> Iterator[Tensor]:
    """Flat ones. Flattening first would copy the whole of a tensor that is not contiguous."""
    if x.numel() <= most:
        yield x.flatten()
        return
    for part in x.split(rows) if (rows := most // (x.numel() // len(x))) else x:
        yield from _slices(part, most)
