"""The known platforms, by name and by device."""

from collections.abc import Iterable

import torch

from rewriter.errors import RewriteError, unknown
from rewriter.platforms.cpu import CPU
from rewriter.platforms.platform import Platform

_platforms: list[Platform] = [CPU()]


def platforms() -> list[Platform]:
    return list(_platforms)


def find_platform(name: str) -> Platform:
    by_name = {alias: platform for platform in platforms() for alias in (platform.name, *platform.aliases)}
    if name not in by_name:
        raise unknown("platform", name, ["auto", *by_name])
    return by_name[name]


def detect_platform(devices: Iterable[torch.device]) -> Platform:
    """An accelerator wins over the CPU, since a model on one may still be handed CPU scalars."""
    device = next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))
    for platform in platforms():
        if platform.owns(device):
            return platform
    raise RewriteError(f"no platform is registered for {device.type} devices")
