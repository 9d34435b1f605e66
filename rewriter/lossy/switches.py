"""The knobs of `precision=`: which of one model's linears and attentions run in 8 bits, and each one's own error."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn

from rewriter import ops
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import dtype_name
from rewriter.lossy.attention import attentions_in, is_attention, knob_name
from rewriter.lossy.budget import Knob, Knobs, Setting
from rewriter.lossy.estimates import effects_on_block, row_error, sampled
from rewriter.lossy.host import Hosted
from rewriter.lossy.kernels import Kernels
from rewriter.lossy.switched import FEW_ROWS, LEAST_ROWS, Input, Layer, Switch, current_switch, keeps_copies
from rewriter.lossy.weights import Slot, Slots, Weights
from rewriter.numerics.bisection import Culprit, left_out
from rewriter.numerics.check import Compiled
from rewriter.ops.quantized import DTYPES, quantized_attention, quantized_weight
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import PLAIN, Plan, dotted
from rewriter.plan.precision import LinearPrecision
from rewriter.timing.race import clear_loss, device_of
from rewriter.timing.tuned_range import is_worth_timing

_VERSION = 1  # of `state`
_RUINOUS = 0.2  # a linear's own error
_RUINOUS_IN_ATTENTION = 0.05  # it grows with the scores, so a large one will be larger on other inputs
_LEAST_QUERIES = 32
_FEW_QUERIES = f"it has fewer than {_LEAST_QUERIES} queries, too few to gain"
_UNCONFIRMED = "it is not calibrated: no call of the whole model has shown that it fits `max_error`"
_UNSUPERVISED = Fallback(
    Kind.UNCALIBRATED,
    "its linears stay in high precision, since the call did not come through the `forward` that measures `max_error`",
    advice="If an add-on has replaced that, optimize after it.",
)
_LOSSLESS = Setting(None)


@dataclass
class _Run:
    """One run of a graph."""

    path: str
    earlier_attentions: int  # in the pieces of a broken graph that this call has run so far
    slots: Slots
    plan: Plan
    kernels: Kernels
    large: list[tuple[Slot, torch.device]]  # the weights that had enough rows, each with its input's device


@dataclass
class _Switch(Switch):
    switches: "Switches"
    run: _Run
    setting: Setting

    def linear(self, source: Input, layer: Layer) -> Tensor:
        return self.switches.linear(self.run, self.setting, source, layer)

    def attention(self, operands: Sequence[Any], number: int, exact_kernel: str, kernel: str) -> Tensor:
        return self.switches.attention(self.run, self.setting, operands, number, exact_kernel, kernel)


class Switches(Knobs):
    """A linear's knob goes by the name of its weight, and an attention's by its region and its number."""

    def __init__(self, precision: str, has_budget: bool, hosts: bool, offer: Callable[[str], Sequence[Kernel]]) -> None:
        """`offer` gives the kernels of a platform, by its name."""
        super().__init__(has_budget)
        self.weights, self.hosted = Weights(), Hosted()
        self._precision, self._hosts = precision, hosts
        self._kernels = cache(lambda platform: Kernels(offer(platform)))
        self._measured: dict[str, LinearPrecision] = {}  # each with the dtype of its high precision
        self._waiting: dict[str, LinearPrecision] = {}
        self._stalled: dict[str, LinearPrecision] = {}  # in high precision, for a fault of their kernels
        self._latest: dict[str, tuple[Plan, str, str]] = {}  # each linear's graph, its kernel, and any fault of that
        self._slots: dict[str, Slots] = {}  # by region
        self._shared: dict[str, LinearPrecision] = {}  # what the other ranks know of `_measured`
        self._raced: WeakSet[Plan] = WeakSet()

    def run(
        self, path: str, module: nn.Module, graphs: Sequence[Compiled], inputs: Sequence[Any], call: Callable[..., Any]
    ) -> Any:
        """`call(*inputs)` runs the last of the region's graphs. Its first call is checked in high precision."""
        graph = graphs[-1]
        if self.setting is None:  # the region is called by itself, and not by the model
            self.forget_changed(path and f"{path}.")
        if path not in self._slots:
            self._slots[path] = Slots(path, module, self.forget)
        self._slots[path].follow(graph.plan)
        setting = self.setting or Setting(self.is_on, is_a_trial=False)
        run = _Run(
            path,
            attentions_in(x.plan for x in graphs[:-1]),
            self._slots[path],
            graph.plan,
            self._kernels(graph.plan.platform),
            [],
        )
        under = partial(self._under, run, call)

        rewrite = graph.rewrite if graph.effects and not graph.effects.unrepeatable else None
        if setting.is_on and rewrite and rewrite.needs_check and not rewrite.has_run:
            (replay := graph.replay(inputs)).run(partial(under, _LOSSLESS))
            replay.rewind()
        if setting.estimates:
            self._estimate(graph if rewrite else None, inputs, under)
        if setting.is_a_trial or graph.plan in self._raced or not (graph.may_be_timed and is_worth_timing(inputs)):
            result = under(setting, *inputs)
        else:
            result = self._race(run, graph, inputs, under, setting)
        for slot, device in run.large if self._hosts else ():
            self.hosted.add(slot, device)
        return result

    def _under(self, run: _Run, call: Callable[..., Any], setting: Setting, *inputs: Any) -> Any:
        token = current_switch.set(_Switch(self, run, setting))
        try:
            return call(*inputs)
        finally:
            current_switch.reset(token)

    def _estimate(self, graph: Compiled | None, inputs: Sequence[Any], under: Callable[..., Any]) -> None:
        """Runs the graph with one linear at a time in 8 bits."""
        if graph:
            replay = graph.replay(inputs)
            exact = replay.run(partial(under, none := Setting(lambda name: False))).returned
            runs = {name: partial(under, Setting(name.__eq__)) for name in sorted(none.met - self.off.keys())}
            effects = effects_on_block(replay, exact, runs)
            for name in runs:
                self._measured[name] = replace(old := self._measured[name], effect=effects.get(name, old.error))
            replay.rewind()

    def _race(self, run: _Run, graph: Compiled, inputs: Sequence[Any], under: Callable[..., Any], on: Setting) -> Any:
        """Runs the graph, and says so if 8 bits make it slower."""
        self._raced.add(graph.plan)
        outcome = (replay := graph.replay(inputs)).run(partial(under, on))
        if rewrite := graph.rewrite:
            exact, ours = (partial(self._under, run, rewrite.run, setting, *inputs) for setting in (_LOSSLESS, on))
            if times := clear_loss(exact, ours, device_of(inputs), replay.rewound):
                reason = f"its graph took {times} with the linears in high precision; they still run in"
                graph.plan.fallbacks.append(Fallback(Kind.SLOWER, f"{reason} {self._precision}, as was asked"))
        return outcome.settle()

    def linear(self, run: _Run, setting: Setting, source: Input, layer: Layer) -> Tensor:
        if setting.is_on is None or (slot := run.slots.of(layer.weight)) is None:
            return run.kernels.exactly(source, layer)
        if source.rows < LEAST_ROWS:
            self._waiting.setdefault(slot.name, _record(slot.name, source.x, reason=FEW_ROWS))
            return run.kernels.exactly(source, layer)
        run.large.append((slot, source.x.device))
        if self._must_wait(run, slot.name, source.x, setting):
            return self._exactly(run, source, layer, slot)
        functions, fault = run.kernels.in_eight_bits(source, layer)
        self._latest[slot.name] = run.plan, layer.kernels.quantized_linear, fault
        if fault:
            names = " with ".join(dict.fromkeys(name for name in layer.kernels[1:] if name != PLAIN))
            if (why := left_out(Culprit(Kind.KERNEL, names), fault)) not in run.plan.fallbacks:
                run.plan.fallbacks.append(why)
        if fault and keeps_copies(source.x):  # on an accelerator, the plain forms would only cost time and memory
            self._stalled[slot.name] = _record(slot.name, source.x, reason=f"its kernel is left out: {fault}")
            return self._exactly(run, source, layer, slot)
        self._stalled.pop(slot.name, None)
        record = self._measured.get(slot.name) or self._measure(run, functions, source, layer, slot)
        if not _is_on(slot.name, record, setting):
            return self._exactly(run, source, layer, slot)
        x, group, copy = source.x, source.group(record.rotated), None
        if keeps_copies(x):
            form, dtype = (group, x.device, x.dtype, layer.weight.stride()), DTYPES[source.precision]
            copy = self.weights.copy(slot, form, lambda: quantized_weight(layer.weight.to(x), None, group, dtype))
        return source.times(layer, group, functions, copy)

    def attention(
        self, run: _Run, setting: Setting, operands: Sequence[Any], number: int, exact_kernel: str, kernel: str
    ) -> Tensor:
        name, query = dotted(run.path, knob_name(run.earlier_attentions + number)), operands[0]
        exactly = partial(run.kernels.call, ops.attention, exact_kernel, operands)
        in_int8 = partial(run.kernels.call, quantized_attention, kernel, operands)
        if not query.numel() or query.size(-2 if operands[-1] else -3) < _LEAST_QUERIES:
            self._waiting.setdefault(name, _record(name, query, reason=_FEW_QUERIES))
            return exactly()
        if setting.is_on is None or self._must_wait(run, name, query, setting):
            return exactly()
        self._latest[name] = run.plan, kernel, ""
        if name not in self._measured:
            error = row_error(in_int8(), exactly())
            reason = f"its own error would be {min(error, 1):.0%} or more" if error > _RUINOUS_IN_ATTENTION else ""
            flops = (
                ops.attention.flops(**dict(zip(ops.attention.parameters, operands, strict=True))) // 2
            )  # the scores'
            self._measured[name] = _record(name, query, error=error, reason=reason, flops=flops)
        return in_int8() if _is_on(name, self._measured[name], setting) else exactly()

    def _must_wait(self, run: _Run, name: str, x: Tensor, setting: Setting) -> bool:
        """Under a budget, a new knob is first met in a trial."""
        if must := name not in self._measured and self.confirmed is not None and not setting.is_a_trial:
            if self.setting is None and _UNSUPERVISED not in run.plan.fallbacks:
                run.plan.fallbacks.append(_UNSUPERVISED)
            self._waiting[name] = _record(name, x, reason=_UNCONFIRMED)
        return must

    def _exactly(self, run: _Run, source: Input, layer: Layer, slot: Slot) -> Tensor:
        """The device keeps a copy of a weight that is on the host."""
        x, weight = source.x, layer.weight
        if weight.device != x.device:
            (weight,) = self.weights.copy(slot, (x.device, x.dtype, weight.stride()), lambda: [layer.weight.to(x)])
        return run.kernels.exactly(source, layer._replace(weight=weight))

    def _measure(self, run: _Run, functions: Any, source: Input, layer: Layer, slot: Slot) -> LinearPrecision:
        sample = Input(sampled(run.kernels.normed(source)), source.precision)
        layer = layer._replace(weight=layer.weight.to(source.x))
        exact = run.kernels.exactly(sample, layer)
        rotated, straight = (row_error(sample.times(layer, sample.group(x), functions), exact) for x in (True, False))
        is_rotated = rotated < 1.25 * straight + 1e-6  # in a near tie, other inputs are likelier to need it
        error = rotated if is_rotated else straight
        record = _record(
            slot.name, source.x, error=error, rotated=is_rotated, flops=2 * source.rows * layer.weight.numel()
        )
        if error > _RUINOUS:
            reason = f"its own error would be {min(error, 1):.0%} or more, with and without the rotation"
            record = replace(record, reason=reason)
        self.weights.watch(slot)
        self._measured[slot.name] = record
        return record

    def known(self) -> dict[str, Knob]:
        harms = {name: x.error if x.effect is None else x.effect for name, x in self._measured.items()}
        return {name: Knob(name, self._measured[name].flops, harm or 0.0) for name, harm in harms.items()}

    def new_measurements(self) -> dict[str, LinearPrecision]:
        return {name: x for name, x in self._measured.items() if self._shared.get(name) is not x}

    def agree(self, of_each_rank: Sequence[Mapping[str, LinearPrecision]]) -> None:
        """Each rank has measured its own rows. All take the worst, and so make one choice."""
        for name in {name for own in of_each_rank for name in own} & self._measured.keys():
            records = (own[name] for own in of_each_rank if name in own)
            self._measured[name] = self._shared[name] = max(records, key=lambda x: (bool(x.reason), x.error or 0))

    def turn_off(self, name: str, reason: str) -> None:
        super().turn_off(name, reason)
        self.weights.drop(name)

    def forget_changed(self, within: str = "") -> bool:
        """A linear whose weight has changed is measured again, but stays off until the budget finds otherwise."""
        if changed := self.weights.forget_changed(within):
            changed += (name for name in self._measured if name.startswith(within) and is_attention(name))
        for name in changed:
            self._measured.pop(name, None)
            (self.confirmed or set()).discard(name)
        return bool(changed)

    def forget(self, names: Collection[str]) -> None:
        for name in list(names):
            self.weights.forget(name)
            (self.confirmed or set()).discard(name)
            for known in (self._measured, self.off, self._waiting, self._stalled):
                known.pop(name, None)

    def records(self, model: nn.Module) -> dict[str, LinearPrecision]:
        """By module."""
        copies, hosted, found = self.weights.copy_bytes(), self.hosted.bytes(model), {}
        for name, record in {**self._waiting, **self._measured, **self._stalled}.items():
            reason = record.reason or self.off.get(name) or ("" if self.is_on(name) else _UNCONFIRMED)
            record = replace(record, reason=reason, copy_bytes=copies.get(name, 0), host_bytes=hosted.get(name, 0))
            record = replace(record, rotated=False) if reason else replace(record, dtype=self._precision)
            found[record.module] = record if reason or name not in self._latest else _ran(record, *self._latest[name])
        return found

    def state(self) -> dict[str, Any]:
        measured = {name: asdict(record) for name, record in self._measured.items()}
        return {"version": _VERSION, "measured": measured, "kept": dict(self.off), "error": self.error}

    def adopt(self, state: Mapping[str, Any], model: nn.Module) -> None:
        if state["version"] == _VERSION:
            there = dict(model.named_parameters(remove_duplicate=False))
            known = {name: x for name, x in state["measured"].items() if name in there or is_attention(name)}
            self._measured = {name: LinearPrecision(**x) for name, x in known.items()}
            self.off, self.error = dict(state["kept"]), state["error"]
            self.confirmed = None if self.confirmed is None else self._measured.keys() - self.off.keys()
            for name in self._measured.keys() & there.keys():
                path, _, attribute = name.rpartition(".")
                self.weights.watch(Slot(name, ref(model.get_submodule(path)), attribute))


def _record(name: str, x: Tensor, **fields: Any) -> LinearPrecision:
    return LinearPrecision(name.removesuffix(".weight"), dtype_name(x.dtype), **fields)


def _is_on(name: str, record: LinearPrecision, setting: Setting) -> bool:
    if record.reason or not setting.is_on:
        return False
    setting.met.add(name)
    return setting.is_on(name)


def _ran(record: LinearPrecision, plan: Plan, kernel: str, fault: str) -> LinearPrecision:
    """With its kernel and the others' reasons. A broken graph's piece knows only the first linear that it ran."""
    alike = [x for x in plan.precision if x.kernel == kernel]
    foreseen = next((x for x in alike if f".{record.module}".endswith(f".{x.module}")), alike[0] if alike else record)
    if fault:
        return replace(record, kernel=PLAIN, declined={**foreseen.declined, kernel: fault})
    return replace(record, kernel=kernel, declined=dict(foreseen.declined))
