"""Steps through a graph on real inputs, and times each node in its place, where caches are as they are in the model."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from rewriter._torch import OpOverload
from rewriter.timing.race import race, wait_for

_MATMULS = re.compile(r"mm\b|matmul|linear|einsum|attention|conv")
_LONG_CALL = 0.02  # seconds; around a shorter one, taking the CPU's pace would cost too much
_MOST_DRIFT = 1.5
Seconds = dict[Node, float]


class Watched(Interpreter):
    """Each call goes through `watch(node, call)`."""

    def __init__(self, module: GraphModule, watch: Callable[..., Any]) -> None:
        super().__init__(module)
        self._watch, self.extra_traceback = watch, False

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function" or not callable(node.target):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        return self._watch(node, partial(node.target, *args, **kwargs))


def step_through(module: GraphModule, device: torch.device, paces: list[float], seconds: Seconds, *inputs: Any) -> Any:
    """Returns the graph's result, and fills `seconds`. An accelerator is timed by its own events, and never waits.

    Runs that are to be compared share one list of `paces`, which starts empty.
    """
    if device.type == "cpu":
        return Watched(module, partial(_on_the_cpu, seconds, paces)).run(*inputs)
    events: dict[Node, tuple[Any, Any]] = {}

    def between_events(node: Node, call: Callable[[], Any]) -> Any:
        start, result = _event(device), call()
        events[node] = start, _event(device)
        return result

    result = Watched(module, between_events).run(*inputs)
    wait_for(device)  # and not for an event, which an NPU whose queue has ended would never reach
    seconds.update({node: start.elapsed_time(end) / 1e3 for node, (start, end) in events.items()})
    return result


def _event(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    event = module.Event(enable_timing=True)
    event.record(*[module.current_stream(device)] if hasattr(module, "current_stream") else [])
    return event


def _on_the_cpu(seconds: Seconds, paces: list[float], node: Node, call: Callable[[], Any]) -> Any:
    """A shared CPU runs a third faster or slower for seconds on end. So a matmul counts at the first pace.

    A reading can be disturbed too. It counts only if the one before bears it out, and not at all if it is far off.
    """
    start, result = time.perf_counter(), call()
    seconds[node] = time.perf_counter() - start
    if seconds[node] > _LONG_CALL and is_heavy(node.target):
        paces.append(pace())
    if paces and is_heavy(node.target) and 1 / _MOST_DRIFT <= (drift := min(paces[-2:]) / paces[0]) <= _MOST_DRIFT:
        seconds[node] /= drift
    return result


def pace() -> float:
    """The seconds that a small matmul takes now."""
    x, out = torch.ones(2, 384, 384, dtype=torch.float32, device="cpu")
    return race({"mm": partial(torch.mm, x, x, out=out)}, x.device, 6).best["mm"]


def is_heavy(target: Any) -> bool:
    """Whether a backend leaves the call as it is: a kernel's own operator, or a matmul."""
    if not isinstance(target, OpOverload):
        return False
    return target.namespace not in ("aten", "prims", "inductor") or bool(_MATMULS.search(target.__name__))
