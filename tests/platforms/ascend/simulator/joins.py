"""Counts the kernels that CANN launches inside a join, which the stand-in sees as one call."""

import math
from collections.abc import Sequence

from torch import Tensor

from . import CHIP, launches

JOINS = ("aten::cat", "aten::stack")
_MOST_INPUTS = 2048 if CHIP == "a5" else 32  # of one kernel; the results are then joined in turn


def count_inner_launches(tensors: Sequence[Tensor]) -> None:
    """Each strided input is first copied by itself. The 950 spares a few of those copies, which is not simulated."""
    tensors = [x for x in tensors if x.numel()]
    if len(tensors) < 2:
        return
    inner, pieces = {"Contiguous": sum(not x.is_contiguous() for x in tensors), "ConcatD": 0}, len(tensors)
    while pieces > _MOST_INPUTS:
        inner["ConcatD"] += pieces // _MOST_INPUTS + (pieces % _MOST_INPUTS > 1)
        pieces = math.ceil(pieces / _MOST_INPUTS)
    launches.update({name: count for name, count in inner.items() if count})
