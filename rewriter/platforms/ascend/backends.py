"""The hand-off to MindIE-SD, and the other backends of an Ascend machine."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch.fx import GraphModule

from rewriter.backends import Backend
from rewriter.errors import RewriteError
from rewriter.platforms.ascend import vendor
from rewriter.torch_internals import named_backend

TORCHAIR = ("torchair", "npu")
ACL_GRAPHS = ("npugraph_ex", "npugraphs")

# Each switch, and how the names of its patterns begin. Fast GELU is another function than tanh GELU;
# the gates take any `a + b * c`, whatever its shapes and dtypes.
_UNSAFE = {
    "enable_fast_gelu": "GELU",
    "enable_wan_residual_gate": "WanResidualGate",
    "enable_minimax_h3_gate": "MiniMaxH3Gate",
}


def turn_off_unsafe_switches() -> None:
    """They belong to the whole process, and MindIE-SD reads those of its patterns once, at its first compile."""
    config = import_module("mindiesd.compilation").CompilationConfig
    config.enable_freezing = False  # with Inductor's freezing on as well, it would miss changed weights
    for switch in _UNSAFE:
        if hasattr(config.fusion_patterns, switch):
            setattr(config.fusion_patterns, switch, False)


def unsafe_switches_in_force() -> list[str]:
    """Those that were on when something else in this process compiled with MindIE-SD."""
    active = import_module("mindiesd.compilation.passes.register_pattern_to_pass").patterns.pattern_replacements
    return [switch for switch, prefix in _UNSAFE.items() if any(name.startswith(prefix) for name in active)]


def _mindie(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    if not vendor.mindie_compile().available:
        raise RewriteError(vendor.mindie_compile().detail)
    turn_off_unsafe_switches()
    return import_module("mindiesd.compilation").MindieSDBackend()(graph, example_inputs)


def _torchair(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    # Not torch.compile's backend "npu", which silently becomes eager in a build without TorchAir.
    vendor.torch_npu()
    torchair = import_module("torchair")
    return torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())(graph, example_inputs)


def _acl_graph(name: str) -> Backend:
    def compile_graph(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        vendor.torch_npu()  # registers the backend
        return named_backend(name)(graph, example_inputs)

    return Backend(name, compile_graph)


MINDIE = Backend("mindiesd", _mindie)
NAMED = [MINDIE, *(Backend(name, _torchair) for name in TORCHAIR), *map(_acl_graph, ACL_GRAPHS)]
