"""An op: a plain PyTorch function that stays one node in a traced graph."""

import inspect
from collections.abc import Callable, Iterable
from enum import Flag, auto
from functools import update_wrapper
from typing import Any, ClassVar

import torch

from rewriter._torch import OpOverload, OpOverloadPacket
from rewriter.ops.samples import Draw, Sample

_LIBRARY = torch.library.Library("rewriter", "FRAGMENT")


class Effect(Flag):
    """What a call does besides giving its results."""

    NONE = 0
    RANDOM = auto()  # it draws random numbers
    ONCE = auto()  # it cannot be undone or repeated, as with a collective that every rank must call equally often


class Op:
    """Decorates an annotated function. The function is the op's meaning; kernels only run it faster."""

    sampled: ClassVar[list["Op"]] = []
    _by_target: ClassVar[dict[Any, "Op"]] = {}

    def __init__(self, plain: Callable[..., Any]) -> None:
        self.plain = plain
        self.name = plain.__name__
        self.parameters = list(inspect.signature(plain).parameters)
        self.target = self._define()
        self.flops: Callable[..., int] = lambda **arguments: 0  # unknown
        self.effects = Effect.NONE
        update_wrapper(self, plain)

    def _define(self) -> OpOverload:
        # Two ops may share a name, as when a notebook cell runs twice; torch's names must be unique.
        namesakes = sum(op.name == self.name for op in self._by_target.values())
        unique = f"{self.name}_v{namesakes + 1}" if namesakes else self.name
        _LIBRARY.define(unique + torch.library.infer_schema(self.plain, mutates_args=()))
        _LIBRARY.impl(unique, self.plain, "CompositeImplicitAutograd")
        self._by_target[target := getattr(torch.ops.rewriter, unique).default] = self
        return target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.name  # copied and pickled by reference, like the function that it decorates

    def register_samples(self, samples: Callable[[Draw], Iterable[Sample]]) -> None:
        self.samples = samples
        self.sampled.append(self)

    def register_flops(self, flops: Callable[..., int]) -> None:
        """The function gets the op's arguments by name. It counts matmuls exactly, and other work roughly."""
        self.flops = flops

    def register_effects(self, effects: Effect) -> None:
        """Its calls are then never dropped, merged or moved. Nothing runs a call with `Effect.ONCE` a second time."""
        self.effects = effects
        torch.fx.node.has_side_effect(self.target)

    @classmethod
    def of(cls, node: torch.fx.Node) -> "Op | None":
        return cls._by_target.get(node.target)


class AtenOp(Op):
    """An op that is one of ATen's operators. It needs no rule, and where no kernel takes it the node stays as it is."""

    def __init__(self, target: OpOverload, plain: Callable[..., Any]) -> None:
        self.target = target
        super().__init__(plain)

    def _define(self) -> OpOverload:
        return self.target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain(*args, **kwargs)


def target_of(op: Any) -> OpOverload:
    """The operator that stands for an op or an ATen overload in a graph."""
    if isinstance(op, Op | OpOverload):
        return op.target if isinstance(op, Op) else op
    name = getattr(op, "__name__", str(op))
    packet = op if isinstance(op, OpOverloadPacket) else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, key) for key in packet.overloads()] if isinstance(packet, OpOverloadPacket) else []
    usable = [str(overload) for overload in overloads if "out" not in overload.__name__.partition(".")[2]]
    advice = f"write {' or '.join(usable)}" if usable else "write an overload such as aten.silu.default"
    raise TypeError(
        f"{op if packet is op else name} is neither an op nor one overload of an ATen operator: {advice}. "
        "`rewriter export model.py -o graph.py --stage normalized` shows the operators in your model"
    )
