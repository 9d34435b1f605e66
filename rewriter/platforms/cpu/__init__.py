"""The CPU: C++ and oneDNN kernels for attention, linears and fused groups, and Inductor for the rest."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import GraphModule

from rewriter.ir.kernel import Kernel
from rewriter.platforms.backends import EAGER, INDUCTOR, Backend, inductors_requirements
from rewriter.platforms.cpu import amx, attention, convolution, fusions, int8, linear, recurrence, toolchain
from rewriter.platforms.platform import Capability, Machine, Platform, Target
from rewriter.timing.hardware import processor_name


class CPU(Platform):
    name = "cpu"
    device_type = "cpu"

    def capabilities(self) -> Sequence[Capability]:
        return [toolchain.compiler(), toolchain.kernels(), amx.capability()]

    def shortfalls(self, target: Target) -> Sequence[str]:
        compiler = toolchain.compiler()
        if compiler.available:
            return []
        return [f"{compiler.detail}. Until then, rewritten graphs run without Inductor and the C++ kernels"]

    def machine(self, target: Target) -> Machine:
        return Machine(hardware=processor_name(torch.device("cpu")))

    def fingerprint(self, target: Target) -> object:
        return toolchain.processor(), toolchain.build_key([]), self.requirements(target)

    def requirements(self, target: Target) -> Mapping[str, str]:
        return {
            "PyTorch's instruction set": torch.backends.cpu.get_cpu_capability(),
            **toolchain.extensions(),
            "oneDNN's switch": str(torch.backends.mkldnn.enabled),
            "flash attention's switch": str(torch.backends.cuda.flash_sdp_enabled()),  # it holds on a CPU too
            **inductors_requirements(),
        }

    def libraries(self) -> Mapping[str, bytes]:
        return toolchain.loaded_libraries()

    def adopt(self, libraries: Mapping[str, bytes]) -> None:
        toolchain.adopt(libraries)

    def kernels(self, target: Target) -> Sequence[Kernel]:
        files = (fusions, attention, linear, convolution, recurrence, int8)
        return [kernel for file in files for kernel in file.KERNELS]

    def backend(self) -> Backend:
        return Backend(INDUCTOR.name, _inductor) if toolchain.compiler().available else EAGER


def _inductor(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """Inductor's first compile waits seconds for its headers, on one core. Another builds the kernels meanwhile."""
    dtypes = {x.dtype for x in example_inputs if isinstance(x, torch.nn.Parameter)} & toolchain.ELEMENTS.keys()
    with ThreadPoolExecutor(1) as pool:
        pool.map(toolchain.kernels, dtypes if len(dtypes) == 1 else ())
        return INDUCTOR.compile(graph, example_inputs)
