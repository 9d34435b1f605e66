"""The sets of releases that can be simulated."""

from typing import NamedTuple


class Stack(NamedTuple):
    torch: str
    vendor: tuple[str, ...]
    conda_build: str = ""  # for x86-64, PyPI has this torch only with gigabytes of CUDA libraries
    mindiesd_python: str = ""  # a release that exists for aarch64 only, whose Python is put over the x86-64 plugin


STACKS = {
    "2.13": Stack("2.13.0", ("torch_npu==2.13.0", "mindiesd==3.1.0")),
    "2.12": Stack("2.12.1", ("torch_npu==2.12.0", "mindiesd==3.1.0"), "mkl"),  # conda-forge's nearest to 2.12.0
    "2.10": Stack("2.10.0", ("torch_npu==2.10.0.post4", "mindiesd==3.1.0"), "generic", mindiesd_python="3.0.0"),
}
CANN = {"2.13": "9.0.0", "2.12": "9.1.0", "2.10": "9.0.0"}  # the release that runtime.c gives as its own
DEFAULT_STACK = "2.13"
