"""Steps through a graph on real inputs, and times each node in its place, where caches are as they are in the model."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from rewriter.torch_internals import OpOverload

_MATMULS = re.compile(r"mm\b|matmul|linear|einsum|attention|conv")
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


def step_through(module: GraphModule, device: torch.device, seconds: Seconds, *inputs: Any) -> Any:
    """Returns the graph's result, and fills `seconds`. An accelerator is timed by its own events, and never waits."""
    marks: dict[Node, tuple[Any, Any]] = {}

    def timed(node: Node, call: Callable[[], Any]) -> Any:
        start, result = _mark(device), call()
        marks[node] = start, _mark(device)
        return result

    result = Watched(module, timed).run(*inputs)
    if device.type == "cpu":
        seconds.update({node: end - start for node, (start, end) in marks.items()})
    else:
        _mark(device).synchronize()
        seconds.update({node: start.elapsed_time(end) / 1e3 for node, (start, end) in marks.items()})
    return result


def _mark(device: torch.device) -> Any:
    if device.type == "cpu":
        return time.perf_counter()
    module = torch.get_device_module(device)
    event = module.Event(enable_timing=True)
    event.record(*[module.current_stream(device)] if hasattr(module, "current_stream") else [])
    return event


def is_heavy(target: Any) -> bool:
    """Whether a backend leaves the call as it is: a kernel's own operator, or a matmul."""
    if not isinstance(target, OpOverload):
        return False
    return target.namespace not in ("aten", "prims", "inductor") or bool(_MATMULS.search(target.__name__))
