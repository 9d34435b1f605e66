"""Loads torch_npu and mindiesd as if the simulated chip were present."""

from importlib import import_module
from unittest import mock

from . import CHIP
from .chips import SOC_VERSIONS


def load() -> None:
    """Import both wheels and give their operators CPU kernels."""
    npu = import_module("torch_npu").npu
    meta_kernels = import_module("torch_npu.op_plugin.meta._meta_registrations")
    for module in (npu, npu._backends, meta_kernels):
        module.get_soc_version = _get_soc_version

    # These would try to initialise the device if they were first imported while it seems to exist.
    import_module("torch._dynamo")
    import_module("torch._inductor.freezing")

    # mindiesd loads its C++ plugin, and its patterns their replacements, only if it sees a device.
    with mock.patch.multiple(npu, is_available=lambda: True, device_count=lambda: 1):
        import_module("mindiesd")
        import_module("mindiesd.compilation.patterns")

    import_module(".operators", __package__)


def _get_soc_version() -> int:
    return SOC_VERSIONS[CHIP]
