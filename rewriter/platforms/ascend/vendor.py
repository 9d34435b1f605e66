"""Probes torch_npu and mindiesd, each part on its own and only when asked. Every "no" keeps its reason."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from rewriter.errors import summary
from rewriter.platforms.ascend.limits import CHIPS
from rewriter.platforms.platform import Capability
from rewriter.platforms.plugins import versions

_CHIP_LOOKUP = "mindiesd.utils.get_platform"


def _probe(name: str, package: str, *needs: str) -> Capability:
    """Whether `package` loads and has each "module:attribute" in `needs`."""
    if not is_installed(package):
        return Capability(name, False, f"{package} is not installed")
    try:
        with redirect_stdout(sys.stderr):
            import_module(package)
    except Exception as error:  # a wrong torch version raises RuntimeError
        return Capability(name, False, f"{package} does not load: {summary(error)}")
    for need in needs:
        module, attribute = need.split(":")
        try:
            getattr(import_module(module), attribute)
        except Exception as error:
            return Capability(name, False, f"{_release(package)} has no working {attribute}: {summary(error)}")
    return Capability(name, True, _release(package))


def _release(package: str) -> str:
    return " ".join([package, *versions(package).values()])


def is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None


def torch_npu() -> Any:
    return import_module("torch_npu")


@cache
def driver() -> Capability:
    return _probe("torch_npu", "torch_npu")


@cache
def cann() -> Capability:
    if not driver().available:
        return driver()._replace(name="CANN")
    try:
        version = import_module("torch_npu.utils").get_cann_version()
    except Exception as error:
        return Capability("CANN", False, f"torch_npu cannot name CANN's release: {summary(error)}")
    return Capability("CANN", bool(version), version or "torch_npu cannot name CANN's release")


@cache
def device() -> Capability:
    if not driver().available:
        return driver()._replace(name="device")
    if not torch_npu().npu.is_available():
        return Capability("device", False, "torch_npu finds no NPU; check npu-smi and CANN's set_env.sh")
    return Capability("device", True, f"{torch_npu().npu.device_count()} x {torch_npu().npu.get_device_name()}")


@cache
def chip() -> Capability:
    """Whether the chip is known. If it is, the detail is its key in CHIPS."""
    if not driver().available:
        return driver()._replace(name="chip")
    try:
        version = torch_npu().npu.get_soc_version()
    except Exception as error:
        return Capability("chip", False, f"torch_npu cannot name the chip: {summary(error)}")
    name = next((name for name, limits in CHIPS.items() if version in limits.soc_versions), None)
    return Capability("chip", bool(name), name or f"SoC version {version} is not a known chip")


@cache
def mindie() -> Capability:
    if not driver().available:
        return driver()._replace(name="MindIE")
    with _keeping_the_format_setting():
        return _probe("MindIE", "mindiesd")


@contextmanager
def _keeping_the_format_setting() -> Iterator[None]:
    """Undoes mindiesd 3.1.0's switch to internal formats on import, which slows every convolution."""
    if not is_installed("mindiesd") or not torch_npu().npu.is_available():
        yield
        return
    torch_npu().npu.init()  # which gives the setting its default; the import would do it anyway
    option = "ALLOW_INTERNAL_FORMAT"
    before = torch_npu()._C._npu_getOption(option)
    try:
        yield
    finally:
        if torch_npu()._C._npu_getOption(option) != before:
            torch_npu()._C._npu_setOption({option: (before or b"").decode()})


@cache
def operator(name: str) -> Capability:
    """Whether this release has an operator: torch_npu's if its name starts with "npu_", or else mindiesd's."""
    package, namespace = (driver(), "npu") if name.startswith("npu_") else (mindie(), "mindiesd")
    if package.available and not hasattr(getattr(torch.ops, namespace), name):
        return Capability(name, False, f"{package.detail} has no {name}")
    return package._replace(name=name)


@cache
def mindie_attention() -> Capability:
    found = _part_of_mindie("MindIE attention", "mindiesd:attention_forward", f"{_CHIP_LOOKUP}:get_npu_device")
    if found.available and import_module(_CHIP_LOOKUP).get_npu_device().name == "UNDEFINED":
        return Capability(found.name, False, f"{found.detail} does not know this chip, and so has no attention for it")
    return found


@cache
def mindie_compile() -> Capability:
    needs = ["mindiesd.compilation:MindieSDBackend", "mindiesd.compilation:CompilationConfig"]
    return _part_of_mindie("MindIE compile", *needs)


@cache
def triton() -> Capability:
    """Whether the installed `triton` is Triton-Ascend, the only one with a backend for the NPU."""
    name, spec = "Triton-Ascend", find_spec("triton")
    if not spec:
        return Capability(name, False, "Triton-Ascend is not installed")
    if not any(Path(folder, "backends", "ascend").is_dir() for folder in spec.submodule_search_locations or ()):
        return Capability(name, False, "the Triton that is installed is not Triton-Ascend")
    return Capability(name, True, _release("triton-ascend"))


def _part_of_mindie(name: str, *needs: str) -> Capability:
    return _probe(name, "mindiesd", *needs) if mindie().available else mindie()._replace(name=name)
