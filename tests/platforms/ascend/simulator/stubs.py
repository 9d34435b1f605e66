"""Builds the stand-ins for CANN's libraries: runtime.c, and an idle function for each other one that is needed."""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

TOOLS = ("gcc", "nm")
RUNTIME = Path(__file__).with_name("runtime.c")
SOURCES = (Path(__file__), RUNTIME)

_VENDOR_BINARIES = (
    "torch_npu/_C.*.so",
    "torch_npu/lib/libtorch_npu.so",
    "torch_npu/lib/libtensorpipe.so",
    "mindiesd/plugin/*/libPTAExtensionOPS.so",
)
_LINKED = re.compile(r"\bU ((?:acl|rt[A-Z]|Hccl|Msprof)\w*)")
_OPERATOR = re.compile(rb"(?<=\0)(aclnn[A-Z][A-Za-z0-9]*?)(?:GetWorkspaceSize)?(?=\0)")
_OTHER_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "nnopbase")

# torch_npu finds these with dlsym, and cannot do without them.
_LOOKED_UP = (
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyStreamForce",
    "aclrtGetLastError",
    "aclrtPeekAtLastError",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetOpWaitTimeout",
    "aclrtSetStreamAttribute",
    "aclrtSetStreamFailureMode",
    "aclrtSetStreamOverflowSwitch",
    "aclrtSetSysParamOpt",
    "aclSetCompileopt",
    "HcclSetConfig",
    *(f"aclDestroy{kind}" for kind in ("Scalar", "TensorList", "ScalarList")),
    *(f"aclDestroy{kind}Array" for kind in ("Int", "Float", "Bool")),
)


def build(environment: Path, folder: Path) -> None:
    """Write into `folder` the libraries that the wheels installed in `environment` need."""
    folder.mkdir(exist_ok=True)
    binaries = [path for pattern in _VENDOR_BINARIES for path in environment.glob(f"lib/*/site-packages/{pattern}")]
    linked = set(_LINKED.findall(subprocess.check_output(["nm", "-D", "--undefined-only", *binaries], text=True)))
    operators = {name.decode() for binary in binaries for name in _OPERATOR.findall(binary.read_bytes())} - linked

    _compile(folder, "ascendcl", _idle([*linked, *_LOOKED_UP]), RUNTIME)
    on_runtime = "-Wl,--no-as-needed", f"-L{folder}", "-lascendcl"
    launchers = [f'int {name}(void) {{ return simulator_launch("{name}"); }}' for name in sorted(operators)]
    planners = _idle(f"{name}GetWorkspaceSize" for name in operators)
    _compile(folder, "opapi", ["int simulator_launch(const char *);", *launchers, *planners], *on_runtime)
    for name in _OTHER_LIBRARIES:
        _compile(folder, name, [], *on_runtime)


def _idle(names: Iterable[str]) -> list[str]:
    """They are weak, so that runtime.c's own win."""
    return [f"__attribute__((weak)) int {name}(void) {{ return 0; }}" for name in sorted(set(names))]


def _compile(folder: Path, name: str, lines: list[str], *more: str | Path) -> None:
    library = folder / f"lib{name}.so"
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-xc", "-", "-xnone", *more]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
