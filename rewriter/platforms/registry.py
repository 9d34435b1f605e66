"""The known platforms, by name and by device."""

from collections.abc import Iterable, Sequence

import torch

from rewriter.errors import unknown
from rewriter.ir import sdpa_choice  # noqa: F401 (exported code imports this module for every kernel's operator)
from rewriter.lossy import switched  # noqa: F401 (as for the next one)
from rewriter.platforms.ascend import Ascend
from rewriter.platforms.cpu import CPU
from rewriter.platforms.gpu import CUDA, MPS, ROCm
from rewriter.platforms.platform import Platform, Target
from rewriter.platforms.plugins import installed

_BUILT_IN = [CPU(), Ascend(), CUDA(), ROCm(), MPS()]
_registered: dict[str, Platform] = {}


def register_platform(platform: Platform) -> None:
    """Makes a platform known by its name and its devices. It takes precedence over earlier ones."""
    if not isinstance(platform, Platform) or not all(hasattr(platform, key) for key in ("name", "device_type")):
        raise TypeError("expected an instance of a Platform subclass that sets `name` and `device_type`")
    unregister_platform(platform.name)
    _registered[platform.name] = platform


def unregister_platform(name: str) -> None:
    _registered.pop(name, None)


def platforms() -> list[Platform]:
    known = [*_BUILT_IN, *installed("rewriter.platforms", Platform), *_registered.values()]
    return list({platform.name: platform for platform in known}.values())


def find_platform(name: str) -> Platform:
    by_name = {alias: platform for platform in platforms() for alias in (platform.name, *platform.aliases)}
    if name not in by_name:
        raise unknown("platform", name, ["auto", *by_name])
    return by_name[name]


def platform_named(name: str) -> Platform:
    """By its own name, which for a device that no platform owns is the device's."""
    return next((platform for platform in platforms() if platform.name == name), _Unknown(name))


def detect_platform(devices: Iterable[torch.device]) -> Platform:
    """An accelerator wins over the CPU, since a model on one may still be handed CPU scalars."""
    device = next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))
    return next((platform for platform in reversed(platforms()) if platform.owns(device)), _Unknown(device.type))


class _Unknown(Platform):
    def __init__(self, device_type: str) -> None:
        self.name = self.device_type = device_type

    def shortfalls(self, target: Target) -> Sequence[str]:
        return [f"no platform is registered for {self.name} devices, so the ops run in their plain forms"]
