"""Which of one model's linears run in 8 bits, and how. Each is measured the first time that it has enough rows."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rewriter import ops
from rewriter.ir.kernel import Kernel, call_with, named, require_suited
from rewriter.ir.nodes import dtype_name
from rewriter.ir.refusal import Refusal
from rewriter.lossy.arithmetic import Multiplier, group_for
from rewriter.lossy.host import Hosted
from rewriter.lossy.operator import FEW_ROWS, LEAST_ROWS, Input, Layer, wired
from rewriter.lossy.trial import EXACT, Race, effects_on_block, race, row_error, sampled
from rewriter.lossy.weights import Slot, Weights
from rewriter.numerics.check import Compiled
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.precision import LinearPrecision
from rewriter.timing.tuned_range import is_clear_loss

_VERSION = 1  # of `state`
_RUINOUS = 0.2  # a linear's own error
_UNCONFIRMED = "no call of the whole model has yet shown that it fits `max_error`"
Admits = Callable[[str], bool]  # by the weight's name


class Equipment(NamedTuple):
    """What a platform offers."""

    multipliers: Sequence[Multiplier]  # the plain form comes last
    exact: Mapping[str, Kernel]  # for linears


@dataclass
class Setting:
    """Overrides the switches for some calls."""

    admits: Admits | None  # None: nothing is measured either
    effects: dict[str, float] | None = None  # if given, it gets each linear's effect, and the call stays exact
    met: set[str] = field(default_factory=set)  # the linears that could have run in 8 bits


_setting: ContextVar[Setting | None] = ContextVar("setting", default=None)


@contextmanager
def switched(setting: Setting) -> Iterator[None]:
    token = _setting.set(setting)
    try:
        yield
    finally:
        _setting.reset(token)


def is_switched() -> bool:
    return _setting.get() is not None


@dataclass
class _Run:
    """One run of a graph."""

    path: str
    module: nn.Module
    equipment: Equipment
    setting: Setting
    races: list[Race] = field(default_factory=list)
    large: list[tuple[Slot, torch.device]] = field(default_factory=list)


class Switchboard:
    def __init__(self, precision: str, has_budget: bool, hosts: bool, equip: Callable[[str], Equipment]) -> None:
        self.measured: dict[str, LinearPrecision] = {}  # by weight, each with the dtype of its high precision
        self.kept: dict[str, str] = {}  # in high precision for the budget's sake, with the reason
        self.admitted: set[str] | None = set() if has_budget else None  # None: all
        self.error = 0.0  # of the whole output, when `kept` was chosen
        self.has_news = False  # a linear waits to be measured against the budget
        self.weights, self.hosted = Weights(), Hosted()
        self.overseen = threading.local()  # has `is_on` while a call of the whole model is under way
        self._precision, self._hosts, self._equip = precision, hosts, equip
        self._equipment: dict[str, Equipment] = {}
        self._waiting: dict[str, LinearPrecision] = {}
        self._slots: dict[str, dict[int, Slot]] = {}  # by region, and then by address
        self._graphs: dict[str, object] = {}  # the latest of each region
        self._names: dict[str, set[str]] = {}  # of each region's weights
        self._races: dict[object, Race] = {}
        self._latest: dict[str, Race] = {}
        self._exact: dict[object, Kernel | None] = {}

    def run(
        self, path: str, module: nn.Module, graph: Compiled, inputs: Sequence[Any], call: Callable[..., Any]
    ) -> tuple[Any, Fallback | None]:
        """`call(*inputs)` runs the graph. Its first call is checked in high precision, like any other graph's."""
        if (platform := graph.plan.platform) not in self._equipment:
            self._equipment[platform] = self._equip(platform)
        if not getattr(self.overseen, "is_on", False):
            self.forget_changed(path and f"{path}.")
        if self._graphs.get(path) is not graph.plan:  # an adapter may have come or gone
            self._graphs[path] = graph.plan
            self._find_slots(path, module)
        setting = _setting.get() or Setting(self._is_admitted)
        run = _Run(path, module, self._equipment[platform], setting)

        def under(setting: Setting, *given: Any) -> Any:
            with wired(partial(self._linear, replace(run, setting=setting))):
                return call(*given)

        is_repeatable = bool(graph.effects and not graph.effects.unrepeatable)
        if setting.admits and is_repeatable and (new := graph.rewrite) and new.needs_check and not new.has_run:
            (replay := graph.replay(inputs)).run(partial(under, Setting(None)))
            replay.rewind()
        if setting.effects is not None:
            setting.effects |= self._effects(graph, inputs, under) if is_repeatable else {}
        result = under(setting, *inputs)
        for slot, device in run.large if self._hosts else ():
            self.hosted.add(slot, device)
        return result, self._loss(run.races)

    def _effects(self, graph: Compiled, inputs: Sequence[Any], under: Callable[..., Any]) -> dict[str, float]:
        replay = graph.replay(inputs)
        exact = replay.run(partial(under, none := Setting(lambda name: False))).returned
        runs = {name: partial(under, Setting(name.__eq__)) for name in sorted(none.met - self.kept.keys())}
        effects = effects_on_block(replay, exact, runs)
        replay.rewind()
        return effects

    def _is_admitted(self, name: str) -> bool:
        return self.admitted is None or name in self.admitted

    def _linear(self, run: _Run, source: Input, layer: Layer) -> Tensor:
        slot, setting = self._slot(run, layer.weight), run.setting
        if slot is None or setting.admits is None:
            return self._exactly(run, source, layer)
        if source.rows < LEAST_ROWS:
            self._wait(slot, source, FEW_ROWS)
            return self._exactly(run, source, layer)
        run.large.append((slot, source.x.device))
        if slot.name not in self.measured and self.admitted is not None and not is_switched():
            self.has_news |= getattr(self.overseen, "is_on", False)
            self._wait(slot, source, _UNCONFIRMED)
            return self._exactly(run, source, layer, slot)
        self._latest[slot.name] = contest = self._race(run, source, layer)
        record = self.measured.get(slot.name) or self._measure(run, contest.winner, source, layer, slot)
        if not record.reason:
            setting.met.add(slot.name)
        if record.reason or not setting.admits(slot.name):
            return self._exactly(run, source, layer, slot)
        run.races.append(contest)
        multiplier, x = contest.winner, source.x
        if x.is_cpu:  # a CPU quantizes the weight as it reads it
            return source.afresh(multiplier, layer, record.rotated)
        group = group_for(x.size(-1), record.rotated)
        kind = multiplier.name, group, x.device, x.dtype, layer.weight.stride()
        copy = self.weights.once_per_weight(slot, kind, lambda: multiplier.prepare(layer.weight.to(x), group))
        return source.times(multiplier, copy, layer, group)

    def _slot(self, run: _Run, weight: Tensor) -> Slot | None:
        """By its memory, since the pieces of a broken graph serve several linears."""
        slot = self._slots.get(run.path, {}).get(address := weight.data_ptr())
        if slot is None or (now := slot.weight) is None or now.data_ptr() != address:
            self._find_slots(run.path, run.module)
        return self._slots[run.path].get(address)

    def _find_slots(self, path: str, module: nn.Module) -> None:
        """It also forgets the linears that the region no longer has."""
        slots = [
            Slot(".".join(filter(None, [inner, name])), owner, name)
            for inner, owner in module.named_modules(prefix=path)
            for name, x in owner.named_parameters(recurse=False)
            if x.dim() == 2
        ]
        self._slots[path] = {x.data_ptr(): slot for slot in slots if (x := slot.weight) is not None}
        names = {slot.name for slot in slots}
        if self._names.setdefault(path, names) != names:
            self.forget(self._names[path] - names)
            self._names[path] = names

    def _wait(self, slot: Slot, source: Input, reason: str) -> None:
        if slot.name not in self._waiting or reason != FEW_ROWS:
            self._waiting[slot.name] = LinearPrecision(_module(slot.name), dtype_name(source.x.dtype), reason=reason)

    def _exactly(self, run: _Run, source: Input, layer: Layer, slot: Slot | None = None) -> Tensor:
        """With a `slot`, the device keeps a copy of a weight that is on the host."""
        x, weight = source.values(run.equipment.multipliers[0]), layer.weight
        if slot and weight.device != x.device:
            form = EXACT, x.device, x.dtype, weight.stride()
            (weight,) = self.weights.once_per_weight(slot, form, lambda: [layer.weight.to(x)])
        operands = x, weight.to(x), layer.bias
        if (kind := (layer.exact_kernel, x.dim(), x.dtype, x.device, weight.shape)) not in self._exact:
            self._exact[kind] = _if_suited(run.equipment.exact.get(layer.exact_kernel), operands)
        kernel = self._exact[kind]
        y = call_with(kernel.run, named(kernel, operands)) if kernel and kernel.run else ops.linear(*operands)
        return ops.gelu_mlp.plain(y, None, None, None, None) if layer.gelu else y

    def _race(self, run: _Run, source: Input, layer: Layer) -> Race:
        x = source.x
        kind = x.device, x.dtype, layer.weight.shape, layer.gelu, source.rows.bit_length() // 2
        if kind not in self._races:
            here = layer._replace(weight=layer.weight.to(x))
            exact = partial(self._exactly, run, source, here)
            self._races[kind] = race(run.equipment.multipliers, source, here, exact)
        return self._races[kind]

    def _measure(self, run: _Run, multiplier: Multiplier, source: Input, layer: Layer, slot: Slot) -> LinearPrecision:
        sample, layer = sampled(source.values(multiplier)), layer._replace(weight=layer.weight.to(source.x))
        exact = self._exactly(run, sample, layer)
        rotated, straight = (row_error(sample.afresh(multiplier, layer, x), exact) for x in (True, False))
        is_rotated = rotated < 1.25 * straight + 1e-6  # in a near tie, other inputs are likelier to need it
        error = rotated if is_rotated else straight
        reason = f"its own error would be {min(error, 1):.0%} or more, with and without the rotation"
        self.weights.watch(slot)
        self.measured[slot.name] = record = LinearPrecision(
            *(_module(slot.name), dtype_name(source.x.dtype), error, reason * (error > _RUINOUS), is_rotated),
            flops=2 * source.rows * layer.weight.numel(),
        )
        return record

    def _loss(self, races: Sequence[Race]) -> Fallback | None:
        timed = [x for x in races if x.seconds]
        ours, exact = sum(x.seconds[x.winner.name] for x in timed), sum(x.seconds[EXACT] for x in timed)
        if not is_clear_loss(exact, ours):
            return None
        times = f"{ours * 1e3:.1f} ms in {self._precision}, against {exact * 1e3:.1f} ms in high precision"
        return Fallback(Kind.SLOWER, f"its linears measured {times}; they still run in {self._precision}, as was asked")

    def forget_changed(self, within: str = "") -> bool:
        """A linear whose weight has changed is measured again."""
        for name in (changed := self.weights.forget_changed(within)):
            self.measured.pop(name, None)
            (self.admitted or set()).discard(name)
        return bool(changed)

    def forget(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.weights.forget(name)
            (self.admitted or set()).discard(name)
            for known in (self.measured, self.kept, self._waiting):
                known.pop(name, None)

    def records(self, model: nn.Module) -> dict[str, LinearPrecision]:
        """By module."""
        copies, hosted, found = self.weights.copy_bytes(), self.hosted.bytes(model), {}
        for name, record in {**self._waiting, **self.measured}.items():
            reason = record.reason or self.kept.get(name) or _UNCONFIRMED * (not self._is_admitted(name))
            record = replace(record, reason=reason, copy_bytes=copies.get(name, 0), host_bytes=hosted.get(name, 0))
            record = replace(record, rotated=False) if reason else replace(record, dtype=self._precision)
            if not reason and (latest := self._latest.get(name)):
                record = replace(record, kernel=latest.winner.name, declined=dict(latest.declined))
            found[record.module] = record
        return found

    def state(self) -> dict[str, Any]:
        """The choices, as JSON can hold them."""
        measured = {name: asdict(record) for name, record in self.measured.items()}
        return {"version": _VERSION, "measured": measured, "kept": dict(self.kept), "error": self.error}

    def adopt(self, state: Mapping[str, Any], model: nn.Module) -> None:
        """Takes the `state` of a model with the same weights."""
        if state["version"] == _VERSION:
            there = dict(model.named_parameters(remove_duplicate=False))
            self.measured = {name: LinearPrecision(**x) for name, x in state["measured"].items() if name in there}
            self.kept, self.error = dict(state["kept"]), state["error"]
            self.admitted = None if self.admitted is None else self.measured.keys() - self.kept.keys()
            for name in self.measured:
                path, _, attribute = name.rpartition(".")
                self.weights.watch(Slot(name, model.get_submodule(path), attribute))


def _module(weight: str) -> str:
    return weight.removesuffix(".weight")


def _if_suited(kernel: Kernel | None, operands: Sequence[Any]) -> Kernel | None:
    try:
        if kernel:
            require_suited(kernel.chosen(), named(kernel, [x if x is None else x.detach() for x in operands]))
    except Refusal:
        return None
    return kernel
