"""Puts a block's attentions behind switches, where a kernel for int8 has been timed and is clearly the faster."""

import math
from collections.abc import Iterable
from functools import partial

from torch.fx import Node

from rewriter import ops
from rewriter.ir.edit import IN_AUTOCAST, KERNEL, SDPA_CHOICE, SITES, WITHIN, marking, replace
from rewriter.ir.kernel import suits
from rewriter.ir.nodes import arguments, dtype_name, value
from rewriter.ir.offer import Offer, sites_of
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.unit import Unit
from rewriter.lossy.switched import eight_bit_attention
from rewriter.ops.quantized import quantized_attention
from rewriter.plan.graph import PLAIN, Plan
from rewriter.plan.precision import INT8, LinearPrecision
from rewriter.timing.race import winner

NAME = "int8_attention"
_MARGIN = 1.05  # a smaller gain is not worth an error


def attention_in_int8(offer: Offer, has_switches: bool) -> Pass:
    about = "Puts each attention of a block behind a switch, where int8 has measured faster."
    return Pass(NAME, Stage.LOWER, partial(_rewrite, offer, has_switches), about)


def knob_name(number: int) -> str:
    return f"attention {number}"  # no module has a space in its name


def is_attention(knob: str) -> bool:
    return knob.rpartition(".")[2].startswith("attention ")


def attentions_in(plans: Iterable[Plan]) -> int:
    return sum(is_attention(record.module) for plan in plans for record in plan.precision)


def _rewrite(offer: Offer, has_switches: bool, unit: Unit) -> None:
    if not unit.is_block or ops.attention.name in offer.chosen:
        return
    kernels = [kernel.chosen() for kernel in offer.kernels if kernel.op is quantized_attention]
    for node in unit.graph.find_nodes(op="call_function", target=ops.attention.target):
        operands = list(arguments(node).values())
        is_ours = node.users and not node.meta.get(SDPA_CHOICE) and not node.meta.get(IN_AUTOCAST)
        if not is_ours or value(node).dtype != value(operands[0]).dtype:  # under autocast
            continue
        if not any(suits(kernel, value(operands)) for kernel in kernels):
            continue
        if has_switches:
            _switch(offer, unit, node, attentions_in([unit.plan]) + 1)
        else:
            replace(node, quantized_attention, *operands)


def _switch(offer: Offer, unit: Unit, node: Node, number: int) -> None:
    sites = sites_of(unit, node)
    operands = value(list(arguments(node).values()))
    exact, lossy = (
        offer.would_choose(op, operands, node, sites[0].place) for op in (ops.attention, quantized_attention)
    )
    if quantized_attention.name not in offer.chosen and lossy.kernel != PLAIN:
        seconds = {INT8: lossy.seconds.get(lossy.kernel, math.inf), "exact": exact.seconds.get(exact.kernel, 0.0)}
        if winner(seconds, "exact", _MARGIN) != INT8:
            ratio = seconds[INT8] / (seconds["exact"] or seconds[INT8])
            reason = f"in int8 it measured {ratio:.2f} times the time, which is no clear gain"
            unit.plan.precision.append(LinearPrecision(knob_name(number), dtype_name(value(node).dtype), reason=reason))
            return
    if lossy.kernel == PLAIN and offer.chosen.get(quantized_attention.name) != PLAIN:
        sites[0].declined |= lossy.declined
        return
    with marking(node, {KERNEL: INT8, WITHIN: tuple(sites[:1])}):
        added = replace(node, eight_bit_attention, *arguments(node).values(), number, exact.kernel, lossy.kernel)
    added[0].meta[SITES] = sites
    sites[0].kernel, sites[0].seconds = INT8, exact.seconds | {x: y for x, y in lossy.seconds.items() if x != PLAIN}
    unit.plan.precision.append(LinearPrecision(knob_name(number), INT8, kernel=lossy.kernel, declined=lossy.declined))
