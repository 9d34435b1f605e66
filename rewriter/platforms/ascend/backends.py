"""The hand-off to MindIE-SD, and the other backends of an Ascend machine."""

import copy
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.fx import GraphModule

from rewriter._torch.backend_code import BackendCode
from rewriter._torch.compilers import named_backend
from rewriter.errors import RewriteError
from rewriter.ir.aliasing import storages
from rewriter.ir.nodes import aten
from rewriter.plan.fallback import Fallback, Kind, Reporting
from rewriter.platforms.ascend import vendor
from rewriter.platforms.ascend.autocast import use_autocasts_cache
from rewriter.platforms.ascend.tracing import keeping_sizes_symbolic
from rewriter.platforms.backends import EAGER, Backend, CompileFunction
from rewriter.platforms.replay import recording

TORCHAIR = ("torchair", "npu")
ACL_GRAPHS = ("npugraph_ex", "npugraphs")

_NPUGRAPH_EX_OPTIONS = {
    "frozen_parameter": False,  # so that each block gets a recording of its own, by its weights' addresses
    "capture_limit": 1024,  # the default of 64 is too few for sixty blocks at two shapes
    "clone_input": True,  # or else later inputs are copied into the first call's tensors
    "clone_output": True,  # or else a later call overwrites the results
    "pattern_fusion_pass": False,  # it would take what the rules refused
}
_NOT_RECORDED = Fallback(
    Kind.REPLAY,
    "mindiesd's ACL graph switches are not followed, since it would copy each block's weights over another's; "
    'backend="npugraphs" records each block by itself',
)

_compiling = threading.Lock()


def _mindie(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    if not vendor.mindie_compile().available:
        raise RewriteError(vendor.mindie_compile().detail)

    class WithoutPatterns(_keeping_copies(import_module("mindiesd.compilation").MindieSDBackend)):  # type: ignore[misc]
        """Skips mindiesd's patterns, which would take what the rules refused, unchecked. Some change the maths."""

        @classmethod
        def apply_pattern_match_passes(cls, graph: GraphModule, inputs: Any) -> None:
            built.note(graph, graph)  # the passes after this one change it in place

    built = BackendCode(graph)
    use_autocasts_cache(graph)
    built.run = _compile_with(WithoutPatterns(), graph, example_inputs)
    return _noting_the_switches(built)


def _keeping_copies(backend: type) -> type:
    class KeepingCopies(backend):  # type: ignore[misc]
        @classmethod
        def apply_redundant_node_elimination_pass(cls, graph: GraphModule, inputs: Any) -> None:
            _keep_returned_copies(graph)
            super().apply_redundant_node_elimination_pass(graph, inputs)

    return KeepingCopies


def _keep_returned_copies(module: GraphModule) -> None:
    """mindiesd drops each `aten.clone`. A caller's write to such a result would then go to an input or a weight."""
    returned = storages(module.graph.output_node().args)
    for node in module.graph.find_nodes(op="call_function", target=aten.clone.default):
        if storages(node) & returned:
            node.target = torch.clone
    module.recompile()


def _compile_with(backend: Any, graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """Its `compile` is all of a call of MindieSDBackend but the ACL graph."""
    config = import_module("mindiesd.compilation").CompilationConfig
    with _compiling:  # the switch belongs to the whole process
        was_freezing, config.enable_freezing = config.enable_freezing, False  # it could miss changed weights
        try:
            return backend.compile(graph, example_inputs)
        finally:
            config.enable_freezing = was_freezing


def _noting_the_switches(run: Callable[..., Any]) -> Callable[..., Any]:
    config = import_module("mindiesd.compilation").CompilationConfig
    is_asked_for = any(getattr(config, name, False) for name in ("aclgraph_only", "aclgraph_with_compile"))
    return _Unrecorded(run) if is_asked_for else run


@dataclass
class _Unrecorded(Reporting):
    run: Callable[..., Any]

    def __call__(self, *inputs: Any) -> Any:
        self.tell(_NOT_RECORDED)
        return self.run(*inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.run,)  # another process has switches of its own


def for_shared_graphs(users_own: CompileFunction) -> CompileFunction:
    """The vendor's backends, as a user has set them up, may tie a graph to its first block's weights."""
    if isinstance(users_own, getattr(sys.modules.get("mindiesd.compilation"), "MindieSDBackend", ())):
        (safe := copy.copy(users_own)).__class__ = _keeping_copies(type(users_own))
        return lambda graph, inputs: _noting_the_switches(_compile_with(safe, graph, inputs))
    config = users_own.keywords.get("compiler_config") if isinstance(users_own, partial) else None
    return partial(_refuse, hazard) if (hazard := _hazard_in(config)) else users_own


def _hazard_in(config: Any) -> str | None:
    """TorchAir's config keeps in groups what npugraph_ex's has at its top."""
    if getattr(getattr(config, "experimental_config", config), "frozen_parameter", False):
        return "under the backend's `frozen_parameter`, every block would run with the first one's weights"
    if getattr(getattr(config, "mode", None), "value", None) in ("reduce-overhead", "npugraph_ex"):
        options = getattr(getattr(config, "debug", None), "aclgraph", config)
        for name in ("clone_input", "clone_output", "enable_output_clone"):
            if not getattr(options, name, True):
                return f"without the backend's `{name}`, a later call would overwrite an earlier one's tensors"
    return None


def _refuse(reason: str, graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    raise RewriteError(reason)


def _torchair(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    # Not torch.compile's backend "npu", which silently becomes eager in a build without TorchAir.
    vendor.torch_npu()
    torchair = import_module("torchair")
    with keeping_sizes_symbolic(False):  # it converts the vendor's operators only
        return torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())(graph, example_inputs)


def _npugraph_ex(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    vendor.torch_npu()  # registers the backend
    return named_backend("npugraph_ex")(graph, example_inputs, options=dict(_NPUGRAPH_EX_OPTIONS))


MINDIE = Backend("mindiesd", _mindie)
NAMED = [
    MINDIE,
    *(Backend(name, _torchair, replays=True) for name in TORCHAIR),
    Backend("npugraph_ex", _npugraph_ex, replays=True),
    recording("npugraphs", EAGER, "npu"),  # torch_npu's own would copy every weight on each call
]
