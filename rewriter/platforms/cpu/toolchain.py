"""Builds the C++ kernels at first use, with the compiler that Inductor uses."""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from rewriter._torch.operators import cpu_has_bf16_dot
from rewriter.cache.disk import as_file, cached_file, digest
from rewriter.ir.refusal import Missing
from rewriter.platforms.platform import Capability
from rewriter.timing.race import race, winner

_SOURCES = Path(__file__).with_name("csrc")
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-Wno-psabi"]
ELEMENTS = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-DLANES=16"]
INSTRUCTION_SETS = {
    "avx2": [*AVX2, "-DLANES=8", "-DBF16_PAIRS=0"],
    "avx512": [*AVX512, "-DBF16_PAIRS=0"],
    "avx512_bf16": [*AVX512, "-mavx512bf16", "-DBF16_PAIRS=1"],
}


class _Library(NamedTuple):
    code: ctypes.CDLL
    contents: bytes  # the cache may drop its file


_in_use: dict[str, _Library] = {}  # by their sources and elements
_adopted: dict[str, _Library] = {}  # from a saved file
_tried: dict[tuple[str, str], _Library | str] = {}  # also by the compiler; a failure is its reason


def _command() -> str:
    return os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")


def compiler() -> Capability:
    return _probe(_command())


@cache
def _probe(command: str) -> Capability:
    try:
        version = subprocess.run([command, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return Capability("C++ compiler", False, f"no working C++ compiler ({command}); install g++ or set CXX")
    return Capability("C++ compiler", True, version.partition("\n")[0])


def instruction_set() -> str | None:
    """Follows PyTorch's own choice, and so ATEN_CPU_CAPABILITY."""
    name = torch.backends.cpu.get_cpu_capability().lower()
    return name if name in INSTRUCTION_SETS else None


def _fastest_build(name: str, dtype: torch.dtype) -> str:
    """`vdpbf16ps` is twice as fast as fp32 on AMD's CPUs, and half as fast on some of Intel's. So it is timed."""
    if name != "avx512" or dtype != torch.bfloat16 or not cpu_has_bf16_dot():
        return name

    def measured() -> bytes:
        probe = ctypes.CDLL(str(_built("probe", INSTRUCTION_SETS["avx512_bf16"])))
        times = race({"avx512": probe.with_floats, "avx512_bf16": probe.with_pairs}, torch.device("cpu"), 20)
        return winner(times.best, "avx512").encode()

    return cached_file("cpu-build", digest(processor(), build_key([])), measured).read_text()


@cache
def processor() -> list[str]:
    """Machines with different CPUs may share a home folder."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return sorted({line for line in lines if line.startswith(("model", "cpu family", "flags", "CPU part"))})


def extensions() -> dict[str, str]:
    """Inductor builds for all that this CPU has."""
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    vectors = (name for name, has in features.items() if has is True and re.match("avx|amx|fma|bmi|sse|sve|neon", name))
    return {f"the instruction set {name}": "there" for name in sorted(vectors)}


def build_key(flags: Sequence[str]) -> str:
    sources = [path.read_bytes() for path in sorted(_SOURCES.iterdir())]
    return digest(sources, _FLAGS, flags)  # any compiler's build will do, and so it serves where there is none


def build(flags: Sequence[str], dtype: torch.dtype, source: str = "kernels") -> Path:
    return _built(source, [*flags, f"-DELEMENT={ELEMENTS[dtype]}"])


def _built(source: str, flags: Sequence[str]) -> Path:
    def run_compiler() -> bytes:
        if not compiler().available:
            raise Missing(compiler().detail)
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernels.so")
            command = [_command(), *_FLAGS, *flags, str(_SOURCES / f"{source}.cpp"), "-o", str(output)]
            subprocess.run(command, capture_output=True, text=True, check=True)
            return output.read_bytes()

    return cached_file(f"cpu-{source}", build_key(flags), run_compiler)


def library(dtype: torch.dtype) -> ctypes.CDLL:
    """Refuses, with the reason, on a machine where the kernels cannot be had."""
    return loaded("kernels", dtype, lambda: INSTRUCTION_SETS[_fastest_build(str(instruction_set()), dtype)])


def loaded(source: str, dtype: torch.dtype, flags: Callable[[], Sequence[str]]) -> ctypes.CDLL:
    name = f"{source} {ELEMENTS[dtype]}"
    if name not in _adopted and (_command(), name) not in _tried:
        _tried[_command(), name] = _load(source, dtype, flags)
    if isinstance(found := _adopted.get(name) or _tried[_command(), name], str):
        raise Missing(found)
    _in_use[name] = found
    return found.code


def loaded_libraries() -> dict[str, bytes]:
    return {name: found.contents for name, found in _in_use.items()}


def adopt(libraries: Mapping[str, bytes]) -> None:
    _adopted.update({name: _opened(as_file(contents)) for name, contents in libraries.items()})


def kernels(dtype: torch.dtype = torch.bfloat16) -> Capability:
    try:
        library(dtype)
        return Capability("C++ kernels", True, _fastest_build(str(instruction_set()), dtype))
    except Missing as missing:
        return Capability("C++ kernels", False, missing.reason)


def _opened(path: Path) -> _Library:
    return _Library(ctypes.CDLL(str(path)), path.read_bytes())


def _load(source: str, dtype: torch.dtype, flags: Callable[[], Sequence[str]]) -> _Library | str:
    if instruction_set() is None or sys.platform != "linux":
        return "the C++ kernels need Linux and an x86-64 CPU with AVX2"
    try:
        return _opened(build(flags(), dtype, source))
    except Missing as error:
        return str(error)
    except subprocess.CalledProcessError as error:
        first = next((line for line in error.stderr.splitlines() if "error" in line.lower()), "no message")
        return f"{_command()} could not build the C++ kernels: {first}"
    except OSError as error:
        return f"the C++ kernels could not be stored or loaded: {error}"
