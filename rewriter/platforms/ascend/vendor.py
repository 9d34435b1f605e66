"""Probes torch_npu and mindiesd, each part on its own and only when asked. Every "no" keeps its reason."""

import sys
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch

from rewriter.errors import summary
from rewriter.platforms.platform import Capability

CHIPS = {"duo": "300I Duo", "a2": "A2", "a3": "A3", "a5": "950"}
CHIP_ALIASES = {"950": "a5", "300i-duo": "duo", "310p": "duo"}
_SOC_VERSIONS = {"duo": range(200, 206), "a2": range(220, 226), "a3": range(250, 257), "a5": range(260, 261)}


def _probe(name: str, package: str, *needs: str) -> Capability:
    """`needs` are "module:attribute" names. Not just ImportError: a wrong torch version raises RuntimeError."""
    if not is_installed(package):
        return Capability(name, False, f"{package} is not installed")
    try:
        with redirect_stdout(sys.stderr):
            for need in (f"{package}:__name__", *needs):
                module, attribute = need.split(":")
                getattr(import_module(module), attribute)
    except Exception as error:
        return Capability(name, False, f"{package} does not load: {summary(error)}")
    return Capability(name, True, f"{package} {next((d.version for d in metadata.distributions(name=package)), '')}")


def is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None


def torch_npu() -> Any:
    return import_module("torch_npu")


@cache
def driver() -> Capability:
    return _probe("torch_npu", "torch_npu")


@cache
def device() -> Capability:
    if not driver().available:
        return driver()._replace(name="device")
    if not torch_npu().npu.is_available():
        return Capability("device", False, "torch_npu finds no NPU; check npu-smi and CANN's set_env.sh")
    return Capability("device", True, f"{torch_npu().npu.device_count()} x {torch_npu().npu.get_device_name()}")


@cache
def chip() -> Capability:
    """Its detail is a key of CHIPS."""
    if not driver().available:
        return driver()._replace(name="chip")
    try:
        version = torch_npu().npu.get_soc_version()
    except Exception as error:
        return Capability("chip", False, f"torch_npu cannot name the chip: {summary(error)}")
    name = next((name for name, versions in _SOC_VERSIONS.items() if version in versions), None)
    return Capability("chip", bool(name), name or f"SoC version {version} is not a known chip")


@cache
def mindie() -> Capability:
    found = _probe("MindIE", "mindiesd") if driver().available else driver()._replace(name="MindIE")
    if found.available and not hasattr(torch.ops.mindiesd, "adaln"):
        return Capability("MindIE", False, "mindiesd has not loaded its operators for this torch and device")
    return found


@cache
def mindie_attention() -> Capability:
    return _part_of_mindie("MindIE attention", "mindiesd:attention_forward")


@cache
def mindie_compile() -> Capability:
    needs = ["mindiesd.compilation:MindieSDBackend", "mindiesd.compilation:CompilationConfig"]
    return _part_of_mindie("MindIE compile", *needs, "mindiesd.compilation.passes:once_flag")


def _part_of_mindie(name: str, *needs: str) -> Capability:
    return _probe(name, "mindiesd", *needs) if mindie().available else mindie()._replace(name=name)
