"""The base class of platforms."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from rewriter._torch import OpOverload
from rewriter.ir.kernel import Kernel
from rewriter.ir.passes import Pass
from rewriter.platforms.backends import EAGER, Backend, CompileFunction


class Capability(NamedTuple):
    name: str
    available: bool
    detail: str  # a version if it is available, else why not


class Target(NamedTuple):
    """What the user asked for."""

    chip: str | None = None
    backend: str = "auto"
    preview: bool = False  # nothing will run, so the platform's packages need not be there


class Machine(NamedTuple):
    """What kernels were chosen for, as the report gives it."""

    chip: str = ""
    versions: Mapping[str, str] = MappingProxyType({})  # of the platform's packages that are installed
    assumptions: Sequence[str] = ()  # what a preview took for granted, in sentences
    hardware: str = ""  # the processor, in words


class Platform:
    name: str
    device_type: str
    aliases: Sequence[str] = ()
    chips: Sequence[str] = ()

    def owns(self, device: torch.device) -> bool:
        return device.type == self.device_type

    def device(self) -> torch.device | None:
        """Where `rewriter doctor --check` runs the kernels; None if this machine has no such device."""
        module = getattr(torch, self.device_type, None)
        device = torch.device(self.device_type) if module and module.is_available() else None
        return device if device and self.owns(device) else None

    def capabilities(self) -> Sequence[Capability]:
        return ()

    def set_up(self, target: Target) -> None:
        """Called before a model is optimized. Raises RewriteError if the platform cannot be used."""

    def shortfalls(self, target: Target) -> Sequence[str]:
        """Sentences about what is missing and costs speed. The user gets them as a warning."""
        return ()

    def machine(self, target: Target) -> Machine:
        return Machine()

    def fingerprint(self, target: Target) -> object:
        """What its kernels' speed depends on, besides the device and torch. Cached timings are filed under its repr."""
        return self.machine(target)

    def requirements(self, target: Target) -> Mapping[str, str]:
        """What compiled code needs to find again on another machine, by what a message calls it."""
        machine = self.machine(target)
        return {"the chip": machine.chip, **machine.versions}

    def libraries(self) -> Mapping[str, bytes]:
        """What it has built in this process, for a saved file to take along."""
        return {}

    def adopt(self, libraries: Mapping[str, bytes]) -> None:
        """Takes another process's `libraries`, whose `requirements` were the same."""

    def while_tracing(self) -> AbstractContextManager[None]:
        """Entered around each call of a region in which Dynamo may trace, on any device."""
        return nullcontext()

    def fake_result(self, operator: OpOverload, arguments: Any, result: Any) -> Any:
        """An operator's fake result as it would be on the device, where that differs from what PyTorch assumes."""
        return result

    def kernels(self, target: Target) -> Sequence[Kernel]:
        """In order of preference. An op that all of them decline runs in its plain form.

        Listing them must import no vendor package when `target.preview` and `target.chip` are set.
        """
        return ()

    def passes(self) -> Sequence[Pass]:
        """They run after the others of their stage."""
        return ()

    def backend(self) -> Backend:
        """The one that `backend="auto"` means."""
        return EAGER

    def for_shared_graphs(self, users_own: CompileFunction) -> CompileFunction:
        """A user's backend in a form that takes weights as inputs, since like blocks share a graph."""
        return users_own

    def stock_compiler(self) -> Any:
        """What a user would give torch.compile as its backend here. `rewriter benchmark` compares with it."""
        return "inductor"

    def named_backends(self) -> Sequence[Backend]:
        return ()
