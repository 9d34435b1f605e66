"""What a user could pick instead of rewriter. `pip install ".[peers]"` adds zentorch, OpenVINO and torchao."""

import copy
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import models
import torch
from torch import Tensor, nn

from rewriter.timing.hardware import noting_memory
from rewriter.timing.race import Around, Race, race

Run = Callable[[], Tensor]
IN_FP32 = "_fp32"  # after a peer's name: it gets `model.float()`, which is faster on a CPU without bf16 instructions


def timed(
    runs: Mapping[str, Run], device: torch.device, rounds: int, around: Around = nullcontext
) -> tuple[Race, dict[str, int]]:
    """The times of interleaved rounds, and the most bytes that each run has added to the memory in use."""
    peaks: dict[str, int] = {}

    @contextmanager
    def watched(name: str) -> Iterator[None]:
        with around(name), noting_memory(device, peaks, name):
            yield

    return race(runs, device, rounds, watched), peaks


def ratios(theirs: Sequence[float], ours: Sequence[float]) -> list[float]:
    """Within each round, where both have met the same load. A hopeless peer has run only one."""
    return [a / b for a, b in zip(theirs, ours, strict=False)]


def speed_up(theirs: Sequence[float], ours: Sequence[float]) -> str:
    found = ratios(theirs, ours)
    return f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})"


def twin(model: nn.Module) -> nn.Module:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def in_fp32(model: nn.Module, inputs: dict[str, Any]) -> models.Case:
    wide = twin(model)
    wide.load_state_dict({name: x.float() for name, x in model.state_dict().items()}, assign=True)
    return wide, models.in_dtype(inputs, torch.float32)


def eager(model: Callable[..., Any], inputs: dict[str, Any]) -> Run:
    return lambda: model(**inputs)[0]


def compiled(model: nn.Module, inputs: dict[str, Any], freezing: bool = False, backend: str = "inductor") -> Run:
    # Dynamo must see the setting too, or it makes the weights inputs and nothing is left to freeze.
    setting = torch._inductor.config.patch(freezing=freezing)
    options = {"freezing": True} if freezing and backend == "inductor" else None
    return setting(eager(torch.compile(twin(model), backend=backend, options=options), inputs))


def zentorch(model: nn.Module, inputs: dict[str, Any]) -> Run:
    import zentorch  # noqa: F401 (it registers its backend)

    return compiled(copy.deepcopy(model), inputs, backend="zentorch")  # it reorders the weights in place


def with_torchao(model: nn.Module, only_in: str = "") -> nn.Module:
    """A copy with torchao's int8 activations and weights, in the linears whose paths hold `only_in`."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    quantize_(model := copy.deepcopy(model), config, lambda x, path: isinstance(x, nn.Linear) and only_in in path)
    return model


def torchao(model: nn.Module, inputs: dict[str, Any], freezing: bool = False) -> Run:
    return compiled(with_torchao(model, "blocks."), inputs, freezing)


class _OnTensors(nn.Module):
    """`torch.jit.trace` takes tensors alone, and in order."""

    def __init__(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.inputs = model, inputs
        self.tensors = {name: x for name, x in inputs.items() if torch.is_tensor(x)}

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.model(**{**self.inputs, **dict(zip(self.tensors, tensors, strict=True))})[0]


def openvino(model: nn.Module, inputs: dict[str, Any]) -> Run:
    """It converts an fp32 model, and runs that in bf16 by itself on a CPU that has the instructions."""
    import openvino as ov

    wrapper = _OnTensors(*in_fp32(model, inputs))
    tensors = tuple(wrapper.tensors.values())
    traced = torch.jit.trace(wrapper, tensors, check_trace=False)
    converted = ov.convert_model(traced, example_input=tensors, input=[list(x.shape) for x in tensors])
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}  # the threads that the others have
    precision = {"INFERENCE_PRECISION_HINT": "f32"} if model.dtype == torch.float32 else {}
    ready = ov.Core().compile_model(converted, "CPU", settings | precision)
    return lambda: torch.from_numpy(ready([x.numpy() for x in tensors])[0])


_MAKERS: dict[str, Callable[[nn.Module, dict[str, Any]], Run]] = {
    "eager": eager,
    "compile": compiled,
    "freezing": partial(compiled, freezing=True),
    "zentorch": zentorch,
    "openvino": openvino,
    "torchao": torchao,
    "torchao_freezing": partial(torchao, freezing=True),
}
PEERS = (*_MAKERS, *(name + IN_FP32 for name in ("compile", "freezing", "zentorch")))


def peer(name: str, model: nn.Module, inputs: dict[str, Any]) -> Run:
    case = in_fp32(model, inputs) if name.endswith(IN_FP32) else (model, inputs)
    return _MAKERS[name.removesuffix(IN_FP32)](*case)
