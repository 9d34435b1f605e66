"""What a user could pick instead of rewriter. `pip install ".[peers]"` adds zentorch, OpenVINO and torchao."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rewriter.benchmark.cases import Case
from rewriter.benchmark.comparison import Peer, Run, eager

IN_FP32 = "_fp32"  # after a peer's name: it gets `model.float()`, which is faster on a CPU without bf16 instructions


def compiled(case: Case, freezing: bool = False, backend: str = "inductor") -> Run:
    # Dynamo must see the setting too, or it makes the weights inputs and nothing is left to freeze.
    setting = torch._inductor.config.patch(freezing=freezing)
    options = {"freezing": True} if freezing and backend == "inductor" else None
    return setting(case._replace(model=torch.compile(case.twin().model, backend=backend, options=options)).run)


def zentorch(case: Case) -> Run:
    import zentorch  # noqa: F401 (it registers its backend)

    return compiled(copy.deepcopy(case), backend="zentorch")  # it reorders the weights in place


def with_torchao(model: nn.Module, only_in: str = "") -> nn.Module:
    """A copy with torchao's int8 activations and weights, in the linears whose paths hold `only_in`."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    quantize_(model := copy.deepcopy(model), config, lambda x, path: isinstance(x, nn.Linear) and only_in in path)
    return model


def torchao(case: Case, freezing: bool = False) -> Run:
    return compiled(case._replace(model=with_torchao(case.model, "blocks.")), freezing)


class _OnTensors(nn.Module):
    """`torch.jit.trace` takes tensors alone, and in order."""

    def __init__(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.inputs = model, inputs
        self.tensors = {name: x for name, x in inputs.items() if torch.is_tensor(x)}

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.model(**{**self.inputs, **dict(zip(self.tensors, tensors, strict=True))})[0]


def openvino(case: Case) -> Run:
    """It converts an fp32 model, and runs that in bf16 by itself on a CPU that has the instructions."""
    import openvino as ov

    wrapper = _OnTensors(*case.in_fp32())
    tensors = tuple(wrapper.tensors.values())
    traced = torch.jit.trace(wrapper, tensors, check_trace=False)
    converted = ov.convert_model(traced, example_input=tensors, input=[list(x.shape) for x in tensors])
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}  # the threads that the others have
    precision = {"INFERENCE_PRECISION_HINT": "f32"} if case.model.dtype == torch.float32 else {}
    ready = ov.Core().compile_model(converted, "CPU", settings | precision)
    return lambda: torch.from_numpy(ready([x.numpy() for x in tensors])[0])


_MAKERS: dict[str, Peer] = {
    "eager": eager,
    "compile": compiled,
    "freezing": partial(compiled, freezing=True),
    "zentorch": zentorch,
    "openvino": openvino,
    "torchao": torchao,
    "torchao_freezing": partial(torchao, freezing=True),
}
PEERS = (*_MAKERS, *(name + IN_FP32 for name in ("compile", "freezing", "zentorch")))


def peer(name: str, case: Case) -> Run:
    return _MAKERS[name.removesuffix(IN_FP32)](case.in_fp32() if name.endswith(IN_FP32) else case)
