"""Puts one operator in the place of all the linears that read one input, with the norm before them and GELU after."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter._torch.dispatch import on_fakes_alone
from rewriter._torch.tensors import is_ordinary, size_hint, symbolically
from rewriter.ir.aliasing import between, is_opaque, written_by
from rewriter.ir.edit import KERNEL, SITES, WITHIN, erase_unused, marking, origins, replace_all
from rewriter.ir.kernel import suits
from rewriter.ir.nodes import arguments, aten, broadcasts_to, dtype_name, same_size, value
from rewriter.ir.offer import Offer, as_offered, sites_of
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.refusal import Refusal
from rewriter.ir.unit import Unit
from rewriter.lossy.candidates import Linear, adapters, linears_of, require_suitable
from rewriter.lossy.switched import (
    FEW_ROWS,
    LEAST_ROWS,
    Input,
    KernelNames,
    Layer,
    eight_bit_linears,
    keeps_copies,
    through,
)
from rewriter.ops.op import Op
from rewriter.ops.quantized import DTYPES, FORMATS, OPS, quantize, quantized_weight
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import PLAIN, Place, Site
from rewriter.plan.precision import LinearPrecision

_NORM_OPERANDS = ("scale", "shift", "weight", "bias")


def in_eight_bits(precision: str, offer: Offer, has_switches: bool, is_accelerator: bool) -> Pass:
    about = f"Puts the linears of a block behind switches, to run in {precision} or in high precision."
    return Pass(precision, Stage.LOWER, _Rewrite(precision, offer, has_switches, is_accelerator), about)


@dataclass
class _Member:
    node: Node
    linears: Sequence[Linear]  # an MLP's second follows in an operator of its own
    site: Site
    records: Sequence[int]  # the linears' positions in the Plan's `precision`
    kernel: str  # for high precision
    format: str  # a key of DTYPES


@dataclass(frozen=True)
class _Rewrite:
    precision: str
    offer: Offer
    has_switches: bool
    is_accelerator: bool

    def __call__(self, unit: Unit) -> None:
        of_adapters, groups = adapters(unit.graph), list[list[_Member]]()
        for node in [node for node in unit.graph.nodes if node.users] if unit.is_block else ():
            if member := self._member(unit, node, of_adapters):
                if group := next((group for group in groups if _may_join(group[0], member)), None):
                    group.append(member)
                else:
                    groups.append([member])
        for group in groups:
            self._replace(unit, group)

    def _member(self, unit: Unit, node: Node, of_adapters: set[Node]) -> _Member | None:
        if not (linears := linears_of(node)) or not all(x.label for x in linears):
            return None
        try:
            for linear in linears:
                require_suitable(node, linear, of_adapters)
            form = self._format(unit, node, linears)
        except Refusal as refusal:
            unit.plan.precision += (_record(node, x, self.precision, refusal.reason) for x in linears)
            return None
        rows = size_hint(math.prod(value(node).shape[:-1]))
        reason = FEW_ROWS if rows is not None and rows < LEAST_ROWS else ""
        if reason and not self.has_switches:
            return None
        records = range(len(unit.plan.precision), len(unit.plan.precision) + len(linears))
        unit.plan.precision += (_record(node, x, self.precision, reason) for x in linears)
        return _Member(node, linears, site := _site(unit, node), records, self._exact_kernel(node, site), form)

    def _format(self, unit: Unit, node: Node, linears: Sequence[Linear]) -> str:
        """The first that has kernels. The plain forms compute in fp32, so an accelerator runs them only if asked to."""
        formats, lacks = FORMATS[self.precision], []
        # Kernels can answer for tensors on their device, or in a preview in which none of them runs.
        can_tell = keeps_copies(value(node)) or not any(kernel.run for kernel in self.offer.kernels)
        if not (self.is_accelerator and can_tell) or PLAIN in (self.offer.chosen.get(op.name) for op in OPS):
            return formats[0]
        offer = self.offer if self.has_switches else replace(self.offer, rank=as_offered)
        for form in formats:
            sites = [x for each in linears for x in _sites(offer, *_fakes(node, each, form), node, unit.place(node))]
            if not (lack := next((site for site in sites if site.kernel == PLAIN), None)):
                return form
            lacks.append(lack)
        reasons = "; ".join(f"{name}: {why}" for name, why in lacks[0].declined.items()) or "none is on offer"
        reason = f"no kernel runs it in {self.precision} ({reasons})"
        kind = Kind.CHOICE if lacks[0].unusable else Kind.NO_KERNEL
        if (why := Fallback(kind, f"a linear stays in high precision, since {reason}")) not in unit.plan.fallbacks:
            unit.plan.fallbacks.append(why)
        raise Refusal(reason)

    def _exact_kernel(self, node: Node, site: Site) -> str:
        """The one that would have run the site. A library that has won an MLP also has a kernel for its linears."""
        offer, operands = self.offer, value(list(arguments(node).values()))
        if choice := offer.chosen.get(ops.linear.name):
            return choice
        kernels = offer.ranked(
            site, operands, [x for x in offer.kernels if x.concerns(node)], offer.chosen.get(site.op)
        )
        return next((kernel.name for kernel in kernels if suits(kernel, operands)), PLAIN)

    def _replace(self, unit: Unit, group: Sequence[_Member]) -> None:
        first, sites = group[0].node, [member.site for member in group]
        linears = [linears_of(member.node) for member in group]  # earlier groups have changed their operands
        x, dtype, form = linears[0][0].x, value(first).dtype, group[0].format
        if norm := self._norm_to_join(x, group):
            sites += sites_of(unit, x)
            for user in [user for user in x.users if user.target == aten.sym_size.int]:
                user.replace_input_with(x, norm["x"])

        def run(source: Input, members: Sequence[int], depth: int, operands: Any) -> list[Tensor]:
            layers = []
            for index in members:
                (weight, bias), linear = operands[index][depth], linears[index][depth]
                layers.append(Layer(weight.t() if turned[index][depth] else weight, bias, linear.gelu))
            if not self.has_switches:
                return through(_as_ops, source, layers)
            return self._switched(unit, source, layers, [group[index] for index in members], depth)

        def replacement(x: Tensor, norm: Any, operands: Any) -> list[Tensor]:
            results = run(_input(x.to(dtype), form, norm), range(len(group)), 0, operands)
            for index in (index for index, each in enumerate(linears) if len(each) > 1):
                (results[index],) = run(Input(results[index], form), [index], 1, operands)
            return results

        turned = [[linear.stored[1] for linear in each] for each in linears]
        operands = [[(linear.stored[0], linear.bias) for linear in each] for each in linears]
        with marking(first, {KERNEL: self.precision, WITHIN: tuple(sites[:1])} if self.has_switches else {}):
            added = replace_all([m.node for m in group], first, replacement, norm["x"] if norm else x, norm, operands)
        if self.has_switches:
            next(node for node in added if isinstance(value(node), list | tuple)).meta[SITES] = sites
        erase_unused(added)
        for site in sites:
            site.kernel = self.precision

    def _norm_to_join(self, x: Node, group: Sequence[_Member]) -> dict[str, Any] | None:
        """Only if a kernel can quantize a norm's rows as it makes them."""
        if not (norm := _private_norm(x, group)):
            return None
        source = _input(value(norm["x"]), group[0].format, value(norm))
        operands = source.x, source.norm, source.eps, source.rms, source.group(), DTYPES[source.precision]
        return norm if any(kernel.op is quantize and suits(kernel, operands) for kernel in self.offer.kernels) else None

    def _switched(
        self, unit: Unit, source: Input, layers: Sequence[Layer], members: Sequence[_Member], depth: int
    ) -> list[Tensor]:
        names = []
        for layer, member in zip(layers, members, strict=True):
            sites = _sites(self.offer, source, layer, member.node, member.site.place)
            names.append("\t".join(KernelNames(member.kernel, *(site.kernel for site in sites))))
            # The report says so if a kernel that the user named is missing.
            unit.plan.other_sites += (site for site in sites if self.offer.chosen.get(site.op) in site.unusable)
            record, declined = unit.plan.precision[member.records[depth]], sites[1].declined
            unit.plan.precision[member.records[depth]] = replace(record, kernel=sites[1].kernel, declined=declined)
        weights, biases, gelus, _ = map(list, zip(*layers, strict=True))
        of_norm = list(source.norm), source.eps, source.rms
        return eight_bit_linears(source.x, *of_norm, weights, biases, gelus, "\n".join(names), source.precision)


def _input(x: Tensor, form: str, norm: Mapping[str, Any] | None) -> Input:
    if not norm:
        return Input(x, form)
    return Input(x, form, list(map(norm.get, _NORM_OPERANDS)), norm["eps"], norm.get("rms", True))


def _fakes(node: Node, linear: Linear, form: str) -> tuple[Input, Layer]:
    (stored, is_turned), result = linear.stored, value(node)
    with symbolically(result):
        weight = value(stored).t() if is_turned else value(stored)
        bias = value(linear.bias).to(result.dtype) if linear.bias else None
        return Input(result.new_empty(*result.shape[:-1], weight.size(1)), form), Layer(weight, bias, linear.gelu)


def _sites(offer: Offer, source: Input, layer: Layer, node: Node, place: Place) -> list[Site]:
    """One for each of the two ops. They get their kernels as in any lowering, but are not put in the graph."""
    sites = []

    def choosing(op: Op, *operands: Any) -> Any:
        sites.append(offer.would_choose(op, operands, node, place))
        return op.plain(*operands) if op is quantize else operands[0]

    with on_fakes_alone(), symbolically(source.x):
        functions = [partial(choosing, op) for op in OPS]
        _as_ops(Input(source.x, source.precision, source.norm, source.eps, source.rms), layer, functions)
    return sites


def _as_ops(source: Input, layer: Layer, functions: Sequence[Callable[..., Any]] = OPS) -> Tensor:
    """A weight's copy is made outside the ops, so that it is not timed with them."""
    x, group, copy = source.x, source.group(), None
    if keeps_copies(x):
        copy = quantized_weight(layer.weight.to(x), None, group, DTYPES[source.precision])
    return source.times(layer, group, functions, copy)


def _record(node: Node, linear: Linear, precision: str, reason: str) -> LinearPrecision:
    dtype = dtype_name(value(node).dtype) if reason else precision
    return LinearPrecision(linear.label.removesuffix(".weight"), dtype, reason=reason, rotated=not reason)


def _site(unit: Unit, node: Node) -> Site:
    if not (sites := sites_of(unit, node)):
        unit.plan.other_sites += (sites := [Site(ops.linear.name, unit.place(node), origins([node]))])
    return sites[0]


def _may_join(first: _Member, later: _Member) -> bool:
    """The later one is then computed in the first's place."""
    if first.linears[0].x is not later.linears[0].x or value(first.node).dtype != value(later.node).dtype:
        return False
    is_ready = all(x.bias is None or x.bias.op == "placeholder" or x.bias < first.node for x in later.linears)
    return first.format == later.format and is_ready and _is_quiet(first.node, later.node)


def _is_quiet(first: Node, last: Node) -> bool:
    return not any(written_by(node) or is_opaque(node) for node in between(first, last))


def _private_norm(x: Node, group: Sequence[_Member]) -> dict[str, Any] | None:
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
