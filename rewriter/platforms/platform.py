"""The base class of platforms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rewriter.backends import EAGER, Backend
from rewriter.engine.kernel import Kernel


class Capability(NamedTuple):
    name: str
    available: bool
    detail: str  # a version if it is available, else why not


class Platform:
    name: str
    device_type: str
    aliases: Sequence[str] = ()

    def owns(self, device: torch.device) -> bool:
        return device.type == self.device_type

    def capabilities(self) -> Sequence[Capability]:
        return ()

    def shortfalls(self) -> Sequence[str]:
        """Sentences about what is missing and costs speed. The user gets them as a warning."""
        return ()

    def kernels(self) -> Sequence[Kernel]:
        """In order of preference. An op that all of them decline runs in its plain form."""
        return ()

    def backend(self) -> Backend:
        return EAGER
