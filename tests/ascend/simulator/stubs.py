"""Builds stand-ins for the CANN libraries that the vendor's binaries link against."""

import re
import subprocess
from pathlib import Path

TOOLS = ("gcc", "nm")

_VENDOR_BINARIES = (
    "torch_npu/_C.*.so",
    "torch_npu/lib/libtorch_npu.so",
    "torch_npu/lib/libtensorpipe.so",
    "mindiesd/plugin/*/libPTAExtensionOPS.so",
)
_CANN_SYMBOL = re.compile(r"\bU ((?:acl|rt[A-Z]|Hccl|Msprof)\w*)")
_EMPTY_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "nnopbase", "opapi")

# Every other function fails, so that an attempt to reach a device cannot pass unnoticed.
_ACL_ERROR_INTERNAL = 500000
_WORKING_FUNCTIONS = {
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned *count) { *count = 0; return 0; }",
    "aclrtGetSocName": 'const char *aclrtGetSocName(void) { return "Ascend910B3"; }',
    "aclGetRecentErrMsg": 'const char *aclGetRecentErrMsg(void) { return "the simulator has no device"; }',
}


def build(environment: Path, folder: Path) -> None:
    """Write into `folder` the libraries that the wheels installed in `environment` need in order to load."""
    folder.mkdir(exist_ok=True)
    failing = {name: f"int {name}(void) {{ return {_ACL_ERROR_INTERNAL}; }}" for name in _needed(environment)}
    _compile(folder / "libascendcl.so", "\n".join((failing | _WORKING_FUNCTIONS).values()))
    for name in _EMPTY_LIBRARIES:
        _compile(folder / f"lib{name}.so", "")


def _needed(environment: Path) -> list[str]:
    binaries = [path for pattern in _VENDOR_BINARIES for path in environment.glob(f"lib/*/site-packages/{pattern}")]
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *binaries], text=True)
    return sorted(set(_CANN_SYMBOL.findall(listing)))


def _compile(library: Path, source: str) -> None:
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library), "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
