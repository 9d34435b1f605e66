"""The releases of CANN, torch_npu, torch and mindiesd that belong together."""

import torch

from rewriter.platforms.ascend import vendor
from rewriter.platforms.platform import Capability
from rewriter.platforms.plugins import versions

# The CANN of each torch_npu, from its COMPATIBILITY.md. The recommended one comes first, and for each torch the best.
_CANN = {
    **dict.fromkeys(["2.12.0", "2.11.0", "2.10.0.post4", "2.9.0.post6", "2.7.1.post8"], "9.1.0"),
    **dict.fromkeys(["2.12.0.post2", "2.11.0.post2", "2.10.0.post6", "2.9.0.post8", "2.7.1.post10"], "9.1"),
    **dict.fromkeys(["2.10.0", "2.9.0.post2", "2.8.0.post4", "2.7.1.post4"], "9.0.0"),
    **dict.fromkeys(["2.9.0", "2.8.0.post2", "2.7.1.post2"], "8.5.0"),
}
_RECOMMENDED = next(iter(_CANN))
# The torches that each mindiesd has a plugin for, and the Python that it needs on aarch64.
_MINDIE = {
    "3.1.0": (("2.7", "2.9", "2.10", "2.11", "2.12", "2.13"), "3.12"),
    "3.0.0": (("2.7", "2.8", "2.9", "2.10"), "3.11"),
}
_MINDIES_CANN = {"3.1.0": "9.1"}  # that its own kernels were built with


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _torch_of(torch_npu: str) -> str:
    return torch_npu.partition(".post")[0]


def install_hint() -> str:
    """For this torch, or else the vendor's recommendation."""
    ours = torch.__version__.partition("+")[0]
    driver = next((x for x in _CANN if _torch_of(x) == ours), _RECOMMENDED)
    mindies = [
        f"mindiesd {name} (on aarch64, with Python {python})"
        for name, (torches, python) in _MINDIE.items()
        if _series(driver) in torches
    ]
    command = f"pip install torch_npu=={driver} torch=={_torch_of(driver)}"
    return f"Install CANN {_CANN[driver]}, then `{command}`. For more kernels, add {' or '.join(mindies)}."


def matching() -> Capability:
    """Whether what is installed is one of the vendor's sets. Others may work too."""
    name, installed = "matching releases", versions("torch_npu", *filter(vendor.is_installed, ["mindiesd"]))
    if not (driver := installed.get("torch_npu", "").partition("+")[0]):
        return Capability(name, False, install_hint())
    cann, mindie, wanted = vendor.cann(), installed.get("mindiesd", ""), _CANN.get(driver)
    faults = []
    if not wanted:
        faults.append(f"torch_npu {driver} is in no set that rewriter knows")
    elif not cann.available or _series(cann.detail) != _series(wanted):
        faults.append(f"torch_npu {driver} goes with CANN {wanted}")
    if _series(torch.__version__) != _series(driver):
        faults.append(f"torch_npu {driver} goes with torch {_torch_of(driver)}")
    if mindie in _MINDIE and _series(driver) not in _MINDIE[mindie][0]:
        faults.append(f"mindiesd {mindie} has no plugin for torch {_series(driver)}")
    if cann.available and _MINDIES_CANN.get(mindie, _series(cann.detail)) != _series(cann.detail):
        faults.append(f"mindiesd {mindie}'s kernels were built with CANN {_MINDIES_CANN[mindie]}")
    if faults:
        return Capability(name, False, f"{'; '.join(faults)}. {install_hint()}")
    return Capability(name, True, ", ".join([f"CANN {cann.detail}", *map(" ".join, installed.items())]))
