"""Ends a trace at a loop or a graph that is too long. Dynamo unrolls loops, and has no limit of its own."""

import operator
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.exc import TorchDynamoException
from torch.fx import GraphModule

MAX_LOOP_STEPS = 512
MAX_NODES = 10_000
_MAX_SYMBOLIC_STEPS = 16  # they make each step ten times as slow to trace


class Limit(Enum):
    NODES = auto()
    STEPS = auto()
    SYMBOLIC_STEPS = auto()  # with fixed sizes the loop may still be unrolled


def count_steps(output: Any, on_reaching: Callable[[Limit], None]) -> None:
    """The graph object that this changes lives for this one trace."""
    has_symbolic_sizes = not torch._dynamo.config.assume_static_by_default
    create_node, steps, frames = output.graph.create_node, Counter[Any](), dict[int, Any]()

    def stop(limit: Limit) -> None:
        on_reaching(limit)  # the exception may reach the caller as another
        raise TorchDynamoException(f"the trace has reached {limit}")

    def counting(kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        if len(output.graph.nodes) > MAX_NODES:
            stop(Limit.NODES)
        if kind != "placeholder":
            frame = frames[id(output.current_tx)] = output.current_tx  # kept alive, so that its id stays its own
            instruction = frame.instruction_pointer, str(target)
            steps.update([(frame.f_code, instruction), (id(frame), instruction)])
            taken = steps[frame.f_code, instruction]
            is_item = target is operator.getitem  # one instruction may unpack many, as `zip(q, k, v, g)` does
            if taken > MAX_LOOP_STEPS * (4 if is_item else 1) or (taken == 2 and _steps_ahead(frame) > MAX_LOOP_STEPS):
                stop(Limit.STEPS)
            if steps[id(frame), instruction] > _MAX_SYMBOLIC_STEPS and has_symbolic_sizes and not is_item:
                stop(Limit.SYMBOLIC_STEPS)
        return create_node(kind, target, *args, **kwargs)

    output.graph.create_node = counting


def stop_counting(captured: GraphModule) -> None:
    """The count holds Dynamo's frames, and through them the model."""
    vars(captured.graph).pop("create_node", None)


def _steps_ahead(frame: Any) -> int:
    """The most that any `for` loop has left, in this frame or in those that called it."""
    callers = getattr(frame, "parent", None)
    return max([0, *map(_items_left, frame.stack), _steps_ahead(callers) if callers else 0])


def _items_left(variable: Any) -> int:
    fields = getattr(variable, "__dict__", {})
    if generator := fields.get("inline_tracer"):  # such as Dynamo's own enumerate
        return max(map(_items_left, generator.stack), default=0)
    if "iterables" in fields:  # zip and map
        lengths = (
            len(x) - fields.get("index", 0) if isinstance(x, list) else _items_left(x) for x in fields["iterables"]
        )
        return min(filter(None, lengths), default=0)
    if "index" in fields and isinstance(fields.get("items"), list):
        return len(fields["items"]) - fields["index"]
    return fields["len"] if isinstance(fields.get("len"), int) else 0
