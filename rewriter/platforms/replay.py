"""CUDA graphs and ACL graphs for compiled regions.

Like blocks share one compiled graph, whose weights are inputs. So each block gets a recording of its own, filed under
its weights' addresses: it reads whatever is there now, and cannot be stale. The other inputs and the outputs are
copied, so a result is never overwritten by a later call. Those copies, some 160 MB for a block of Qwen-Image, can cost
more than the launches that a recording saves. So the first recording at each shape is timed against the graph itself.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewriter._torch.compilers import without_kept_workspaces
from rewriter._torch.tensors import is_ordinary
from rewriter.errors import RewriteError, summary
from rewriter.ir.aliasing import Memory
from rewriter.ir.nodes import is_tensor, value
from rewriter.numerics.liveness import require_live_devices
from rewriter.plan.fallback import Fallback, Kind, Reporting
from rewriter.platforms.backends import Backend
from rewriter.timing.race import race

_MOST_SHAPES = 4  # the latest are kept; true guidance alternates between two
_CALLS_IN_A_ROW = 5
_MOST_WEIGHTS = 1024  # for each shape; offloading may bring new addresses without end


class Recorder:
    """All that touches the device."""

    def __init__(self, device: torch.device) -> None:
        # Recordings reuse each other's memory only if they have one pool and one stream.
        module = torch.get_device_module(device)
        self._device, self._pool, self._stream = device, module.graph_pool_handle(), module.Stream(device)

    @staticmethod
    def stream(device: torch.device) -> Hashable:
        return torch.get_device_module(device).current_stream(device)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Not through `torch.cuda.graph`, which leaves its stream current when a capture fails."""
        module, is_cuda = torch.get_device_module(self._device), self._device.type == "cuda"
        graph = module.CUDAGraph() if is_cuda else module.NPUGraph()
        self._stream.wait_stream(module.current_stream(self._device))
        with module.device(self._device), module.stream(self._stream):
            work()  # libraries make their handles and workspaces for each stream, which cannot be recorded
            module.synchronize(self._device)
            with without_kept_workspaces() if is_cuda else nullcontext():
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        return graph.replay


@dataclass
class _Shape:
    """What the recordings for one set of sizes share."""

    recorder: Recorder
    inputs: dict[int, Tensor]
    outputs: Sequence[Any]
    replays: dict[Hashable, Callable[[], None] | None] = field(default_factory=dict)  # None: seen once
    is_timed: bool = False


class Replayer(Reporting):
    def __init__(self, run: Callable[..., Sequence[Any]], weights: Sequence[int]) -> None:
        self._run, self._weights = run, weights
        self._shapes: dict[Hashable, _Shape | None] = {}  # None where replaying loses
        self._has_failed = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (self._run, self._weights)  # another process makes its own recordings

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        device = next(x.device for x in inputs if isinstance(x, Tensor))
        sizes = tuple((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in inputs)
        key = sizes, Recorder.stream(device), torch.is_inference_mode_enabled()
        addresses = tuple(inputs[i].data_ptr() for i in self._weights)
        with self._lock:
            if self._has_failed or self._shapes.get(key, True) is None:
                return self._run(*inputs)
            shape = self._shapes.pop(key, None)
            if shape and addresses in shape.replays:
                is_ready = shape.replays[addresses] or self._record(shape, addresses, inputs, device)
                self._shapes[key] = shape if is_ready else None
                return self._replay(shape, addresses, inputs) if is_ready else self._run(*inputs)
            outputs = self._run(*inputs)  # libraries tune and allocate on a first call, which cannot be recorded
            self._shapes[key] = shape = shape or self._new_shape(device, inputs, outputs)
            shape.replays[addresses] = None
            _keep_latest(shape.replays, _MOST_WEIGHTS)
            _keep_latest(self._shapes, _MOST_SHAPES)
            return outputs

    def _new_shape(self, device: torch.device, inputs: Sequence[Any], outputs: Sequence[Any]) -> _Shape:
        copied = {i: _copy(x) for i, x in enumerate(inputs) if isinstance(x, Tensor) and i not in self._weights}
        return _Shape(Recorder(device), copied, deepcopy(outputs))

    def _record(self, shape: _Shape, addresses: Hashable, inputs: Sequence[Any], device: torch.device) -> bool:
        """Whether the recording is to be used. If not, the compiled graph runs without one."""

        def work() -> None:
            results = self._run(*(shape.inputs.get(i, x) for i, x in enumerate(inputs)))
            for kept, result in zip(shape.outputs, results, strict=True):
                if isinstance(kept, Tensor):
                    _span(kept).copy_(_span(result))

        try:
            shape.replays[addresses] = shape.recorder.record(work)
        except RuntimeError as error:
            require_live_devices(inputs, error)
            self._has_failed, self._shapes = True, {}
            self.tell(Fallback(Kind.REPLAY, f"recording the graph failed, so it runs without that: {summary(error)}"))
            return False
        if shape.is_timed:
            return True
        candidates = {
            "replayed": partial(_in_a_row, self._replay, shape, addresses, inputs),
            "direct": partial(_in_a_row, self._run, *inputs),
        }
        shape.is_timed = True
        replayed, direct = (seconds / _CALLS_IN_A_ROW for seconds in race(candidates, device, 3).best.values())
        if replayed >= direct:
            times = f"{replayed * 1e3:.2f} ms a call with its copies, against {direct * 1e3:.2f} ms"
            self.tell(Fallback(Kind.SLOWER_REPLAY, f"at one shape a recording took {times}, so none is used there"))
        return replayed < direct

    def _replay(self, shape: _Shape, addresses: Hashable, inputs: Sequence[Any]) -> Sequence[Any]:
        for i, kept in shape.inputs.items():
            _span(kept).copy_(_span(inputs[i]))
        replay = shape.replays[addresses]
        assert replay
        replay()
        return deepcopy(shape.outputs)  # which keeps views of one tensor views of one tensor


def _in_a_row(run: Callable[..., Any], *args: Any) -> None:
    """As blocks are called, so that launching overlaps with the GPU's work."""
    for _ in range(_CALLS_IN_A_ROW):
        run(*args)


def _keep_latest(entries: dict[Hashable, Any], count: int) -> None:
    if len(entries) > count:
        del entries[next(iter(entries))]


def _span(x: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last. Copying that keeps gaps and broadcasts as they are."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([last + 1 if x.numel() else 0], [1])


def _copy(x: Tensor) -> Tensor:
    return _span(x).clone().as_strided(x.shape, x.stride())


def recording(name: str, inner: Backend, device_type: str) -> Backend:
    """The backend that records what `inner` has compiled."""
    return Backend(name, partial(_compile, inner, device_type), replays=True)


def _compile(inner: Backend, device_type: str, module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    graph, memory = module.graph, Memory(module.graph)
    inputs = graph.find_nodes(op="placeholder")
    tensors = [value(node) for node in graph.nodes if is_tensor(node)]
    processor = "GPU" if device_type == "cuda" else "NPU"
    obstacles = {
        "it writes to an input": memory.writes_to(inputs),
        "it returns an input": Memory.INPUTS in memory.of(graph.output_node().all_input_nodes),
        "it holds sparse tensors or tensor subclasses": not all(map(is_ordinary, tensors)),
        f"its tensors are not all on one {processor}": [x.type for x in {x.device for x in tensors}] != [device_type],
    }
    for reason in filter(obstacles.get, obstacles):
        raise RewriteError(f'a recording cannot replay the region, as {reason}; use backend="auto"')
    weights = [i for i, node in enumerate(inputs) if node.meta.get("is_weight")]
    return Replayer(inner.compile(module, example_inputs), weights)
