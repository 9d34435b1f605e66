"""Puts one operator in the place of all the linears that read one input, with the norm before them and GELU after."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter._torch.tensors import is_ordinary, size_hint
from rewriter.compiler.lower import Offer, sites_of
from rewriter.ir.aliasing import between, is_opaque, written_by
from rewriter.ir.edit import KERNEL, SITES, WITHIN, erase_unused, marking, origins, replace_all
from rewriter.ir.kernel import named, require_suited
from rewriter.ir.nodes import arguments, aten, broadcasts_to, dtype_name, same_size, value
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.refusal import Refusal
from rewriter.ir.unit import Unit
from rewriter.lossy.candidates import Linear, adapters, linears_of, require_suitable
from rewriter.lossy.operator import FEW_ROWS, LEAST_ROWS, eight_bit_linears
from rewriter.ops.op import Op
from rewriter.plan.graph import PLAIN, Site
from rewriter.plan.precision import LinearPrecision

_NORM_OPERANDS = ("scale", "shift", "weight", "bias")


def in_eight_bits(precision: str, offer: Offer, joins_norms: bool) -> Pass:
    return Pass(precision, Stage.LOWER, partial(_rewrite, precision, offer, joins_norms))


@dataclass
class _Member:
    node: Node
    linears: Sequence[Linear]  # an MLP's second follows in an operator of its own
    site: Site
    kernel: str  # for high precision


def _rewrite(precision: str, offer: Offer, joins_norms: bool, unit: Unit) -> None:
    of_adapters, groups = adapters(unit.graph), list[list[_Member]]()
    for node in [node for node in unit.graph.nodes if node.users] if unit.is_block else ():
        if not (linears := linears_of(node)) or not all(x.label for x in linears):
            continue
        try:
            for linear in linears:
                require_suitable(node, linear, of_adapters)
        except Refusal as refusal:
            unit.plan.precision += (_record(node, x, precision, refusal.reason) for x in linears)
            continue
        rows = size_hint(math.prod(value(node).shape[:-1]))
        reason = FEW_ROWS if rows is not None and rows < LEAST_ROWS else ""
        unit.plan.precision += (_record(node, x, precision, reason) for x in linears)
        member = _Member(node, linears, site := _site(unit, node), _exact_kernel(offer, node, site))
        group = next((group for group in groups if _may_join(group[0], member)), None)
        groups.append([member]) if group is None else group.append(member)
    for group in groups:
        _replace(unit, group, precision, joins_norms)


def _record(node: Node, linear: Linear, precision: str, reason: str) -> LinearPrecision:
    dtype = dtype_name(value(node).dtype) if reason else precision
    return LinearPrecision(linear.label.removesuffix(".weight"), dtype, reason=reason, rotated=not reason)


def _site(unit: Unit, node: Node) -> Site:
    if not (sites := sites_of(unit, node)):
        unit.plan.other_sites += (sites := [Site(ops.linear.name, unit.place(node), origins([node]))])
    return sites[0]


def _exact_kernel(offer: Offer, node: Node, site: Site) -> str:
    """The one that would have run the site. A library that has won an MLP also has a kernel for its linears."""
    if choice := offer.chosen.get(ops.linear.name):
        return choice
    operands, kernels = value(list(arguments(node).values())), [k for k in offer.kernels if k.concerns(node)]
    for kernel in offer.ranked(site, operands, kernels, offer.chosen.get(site.op)):
        try:
            require_suited(kernel, named(kernel, operands))
        except Exception:
            continue
        return kernel.name
    return PLAIN


def _may_join(first: _Member, later: _Member) -> bool:
    """The later one is then computed in the first's place."""
    if first.linears[0].x is not later.linears[0].x or value(first.node).dtype != value(later.node).dtype:
        return False
    is_ready = all(x.bias is None or x.bias.op == "placeholder" or x.bias < first.node for x in later.linears)
    return is_ready and _is_quiet(first.node, later.node)


def _is_quiet(first: Node, last: Node) -> bool:
    return not any(written_by(node) or is_opaque(node) for node in between(first, last))


def _norm_to_join(x: Node, group: Sequence[_Member]) -> dict[str, Any] | None:
    """One with a scale that is picked by token is left to the fusion that saves making that scale."""
    if Op.of(x) not in (ops.modulated_norm, ops.rms_norm) or value(x).dtype != value(group[0].node).dtype:
        return None
    given, users = arguments(x), set(x.users) - {member.node for member in group}
    operands = {name: given[name] for name in _NORM_OPERANDS if given.get(name) is not None}

    def is_a_row(name: str) -> bool:
        fake, most = value(operands[name]), 1 if name in ("weight", "bias") else value(x).dim()
        runs_along = 0 < fake.dim() <= most and same_size(fake.size(-1), value(x).size(-1))
        return runs_along and is_ordinary(fake) and broadcasts_to(fake, value(x))

    fits = value(x).dim() <= 4 and all(is_a_row(name) and operands[name].target != aten.where.self for name in operands)
    is_private = all(user.target == aten.sym_size.int for user in users)
    return given if fits and is_private and _is_quiet(x, group[0].node) else None


def _replace(unit: Unit, group: Sequence[_Member], precision: str, joins_norms: bool) -> None:
    first, linears = group[0].node, [linears_of(member.node) for member in group]  # earlier groups have changed them
    x, dtype, sites = linears[0][0].x, value(first).dtype, [member.site for member in group]
    norm = _norm_to_join(x, group) if joins_norms else None
    turned = [[linear.stored[1] for linear in each] for each in linears]

    def call(x: Tensor, norm: Any, layers: Sequence[tuple[int, int]], operands: Any) -> list[Tensor]:
        weights = [operands[i][j][0].t() if turned[i][j] else operands[i][j][0] for i, j in layers]
        of_norm = [norm.get(name) for name in _NORM_OPERANDS] if norm else []
        return eight_bit_linears(
            *(x.to(dtype), of_norm, norm["eps"] if norm else 0.0, bool(norm) and norm.get("rms", True)),
            *(weights, [operands[i][j][1] for i, j in layers], [linears[i][j].gelu for i, j in layers]),
            *("\n".join(group[i].kernel for i, _ in layers), precision),
        )

    def replacement(x: Tensor, norm: Any, operands: Any) -> list[Tensor]:
        firsts = call(x, norm, [(i, 0) for i in range(len(group))], operands)
        return [call(y, None, [(i, 1)], operands)[0] if len(linears[i]) > 1 else y for i, y in enumerate(firsts)]

    if norm:
        sites += sites_of(unit, x)
        for user in [user for user in x.users if user.target == aten.sym_size.int]:
            user.replace_input_with(x, norm["x"])
    operands = [[(linear.stored[0], linear.bias) for linear in each] for each in linears]
    with marking(first, {KERNEL: precision, WITHIN: tuple(sites[:1])}):
        added = replace_all([m.node for m in group], first, replacement, norm["x"] if norm else x, norm, operands)
    next(node for node in added if isinstance(value(node), list | tuple)).meta[SITES] = sites
    erase_unused(added)
    for site in sites:
        site.kernel = precision
