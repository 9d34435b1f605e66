"""NVIDIA, AMD and Apple GPUs: attention and MLPs from libraries, and the rest in plain forms, which Inductor fuses."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec

import torch

from rewriter.ir.kernel import Kernel
from rewriter.platforms.backends import EAGER, INDUCTOR, Backend, inductors_requirements
from rewriter.platforms.gpu import attention, eight_bit, libraries, mlp, rope
from rewriter.platforms.platform import Capability, Machine, Platform, Target
from rewriter.platforms.plugins import versions
from rewriter.platforms.replay import recording
from rewriter.timing.hardware import processor_name

# torch's own "cudagraphs" would copy every weight on each call, and overwrite the results of earlier calls.
_CUDA_GRAPHS = [recording("inductor_cudagraphs", INDUCTOR, "cuda"), recording("cudagraphs", EAGER, "cuda")]


class _TritonPlatform(Platform):
    """ROCm builds of torch call their devices "cuda" too; only `torch.version` tells the two apart."""

    device_type = "cuda"
    toolkit: str  # the attribute of `torch.version`

    def owns(self, device: torch.device) -> bool:
        return device.type == "cuda" and bool(torch.version.hip) == (self.toolkit == "hip")

    def capabilities(self) -> Sequence[Capability]:
        version = getattr(torch.version, self.toolkit)
        if not version:
            device = Capability("device", False, f"this torch is not built for {self.name}")
        elif not torch.cuda.is_available():
            device = Capability("device", False, "torch finds no GPU or no driver")
        else:
            device = Capability("device", True, f"{torch.cuda.get_device_name()}, {self.name} {version}")
        return [device, self._inductor()]

    def _inductor(self) -> Capability:
        if find_spec("triton") is None:
            return Capability("Inductor", False, "Triton is not installed")
        if self.toolkit == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (7, 0):
            return Capability("Inductor", False, "Triton needs compute capability 7.0")
        return Capability("Inductor", True, "through Triton")

    def shortfalls(self, target: Target) -> Sequence[str]:
        inductor = self._inductor()
        if inductor.available or target.backend != "auto":
            return []
        return [f"{inductor.detail}, so rewritten graphs run without Inductor"]

    def machine(self, target: Target) -> Machine:
        device = self.device()
        return Machine(hardware=processor_name(device) if device else "no GPU of this kind")

    def requirements(self, target: Target) -> Mapping[str, str]:
        return {"the GPU": self.machine(target).hardware, **versions("triton"), **inductors_requirements()}

    def fingerprint(self, target: Target) -> object:
        return torch.backends.cudnn.version(), libraries.installed(), libraries.switches()

    def kernels(self, target: Target) -> Sequence[Kernel]:
        may_wait = all(target.backend != backend.name for backend in _CUDA_GRAPHS)
        may_compile = target.preview or (target.backend in ("auto", INDUCTOR.name) and self._inductor().available)
        return [*attention.kernels(may_wait=may_wait), *mlp.KERNELS, *rope.KERNELS, *eight_bit.kernels(may_compile)]

    def backend(self) -> Backend:
        return INDUCTOR if self._inductor().available else EAGER

    def named_backends(self) -> Sequence[Backend]:
        return _CUDA_GRAPHS


class CUDA(_TritonPlatform):
    name = "cuda"
    toolkit = "cuda"


class ROCm(_TritonPlatform):
    name = "rocm"
    toolkit = "hip"


class MPS(Platform):
    name = "mps"
    device_type = "mps"

    def capabilities(self) -> Sequence[Capability]:
        if torch.backends.mps.is_available():
            return [Capability("device", True, "Metal")]
        reason = "torch finds no Metal device" if torch.backends.mps.is_built() else "this torch is not built for mps"
        return [Capability("device", False, reason)]

    def backend(self) -> Backend:
        return INDUCTOR
