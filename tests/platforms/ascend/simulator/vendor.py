"""Puts the simulator behind torch_npu, and behind mindiesd once something imports that."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from . import device, graphs, runtime
from .operators import registry


def load() -> None:
    import_module("torch_npu")
    runtime.listen()
    graphs.install()
    _simulate("npu")
    device.give_arithmetic("aten")
    sys.meta_path.insert(0, _WhenMindieIsImported())


def _simulate(namespace: str) -> None:
    registry.register(namespace)
    device.give_arithmetic(namespace)


class _WhenMindieIsImported:
    """Importing mindiesd changes settings of the whole process, so that is left to the script, as on a real machine."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # This module loads the plugin that defines the operators.
        spec = PathFinder.find_spec(name, path) if name == "mindiesd.layers.register_ops" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_simulate(module: ModuleType) -> None:
                execute(module)
                _simulate("mindiesd")

            spec.loader.exec_module = execute_and_simulate
        return spec
