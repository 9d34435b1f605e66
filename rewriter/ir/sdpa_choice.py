"""Keeps the attention kernels that a model chooses with `sdpa_kernel`, which a trace would drop."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rewriter.ir.edit import SDPA_CHOICE
from rewriter.ir.nodes import arguments, aten, value
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.unit import Unit


class Choice(NamedTuple):
    backends: tuple[str, ...]
    in_order: bool

    @property
    def reason(self) -> str:
        return f"the model chooses {' or '.join(self.backends)} itself, with sdpa_kernel"


def _chosen_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    dtype: torch.dtype,
    backends: str,
    in_order: bool,
) -> Tensor:
    operands: list[Any] = [query, key, value, mask]
    if dtype != query.dtype or dtype != key.dtype or dtype != value.dtype:  # autocast does not reach in here
        operands = [x.to(dtype) if x is not None and x.is_floating_point() else x for x in operands]
    with sdpa_kernel([getattr(SDPBackend, name) for name in backends.split()], in_order):
        operands += dropout, causal
        return F.scaled_dot_product_attention(*operands, scale=scale, enable_gqa=grouped)  # type: ignore[misc]


torch.library.custom_op("rewriter::chosen_sdpa", _chosen_sdpa, mutates_args=()).register_fake(_chosen_sdpa)


def _keep_choices(unit: Unit) -> None:
    for node in unit.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        if choice := node.meta.get(SDPA_CHOICE):
            node.args = (*arguments(node).values(), value(node).dtype, " ".join(choice.backends), choice.in_order)
            node.kwargs, node.target = {}, torch.ops.rewriter.chosen_sdpa.default


keeping_sdpa_choices = Pass("sdpa_choices", Stage.LOWER, _keep_choices)
