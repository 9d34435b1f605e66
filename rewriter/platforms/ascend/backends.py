"""The hand-off to MindIE-SD, and the other backends of an Ascend machine."""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch.fx import GraphModule

from rewriter._torch.backend_code import BackendCode
from rewriter._torch.compilers import named_backend
from rewriter.errors import RewriteError
from rewriter.platforms.ascend import vendor
from rewriter.platforms.ascend.autocast import use_autocasts_cache
from rewriter.platforms.ascend.tracing import keeping_sizes_symbolic
from rewriter.platforms.backends import Backend

TORCHAIR = ("torchair", "npu")
ACL_GRAPHS = ("npugraph_ex", "npugraphs")

_compiling = threading.Lock()


def _mindie(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    if not vendor.mindie_compile().available:
        raise RewriteError(vendor.mindie_compile().detail)
    compilation = import_module("mindiesd.compilation")

    class WithoutPatterns(compilation.MindieSDBackend):  # type: ignore[name-defined, misc]
        """Skips mindiesd's patterns, which would take what the rules refused, unchecked. Some change the maths."""

        @classmethod
        def apply_pattern_match_passes(cls, graph: GraphModule, inputs: Any) -> None:
            built.note(graph, graph)  # the passes after this one change it in place

    built = BackendCode(graph)
    use_autocasts_cache(graph)
    config = compilation.CompilationConfig
    with _compiling:  # the switch belongs to the whole process
        was_freezing, config.enable_freezing = config.enable_freezing, False  # it could miss changed weights
        try:
            built.run = WithoutPatterns()(graph, example_inputs)
        finally:
            config.enable_freezing = was_freezing
    return built


def _torchair(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    # Not torch.compile's backend "npu", which silently becomes eager in a build without TorchAir.
    vendor.torch_npu()
    torchair = import_module("torchair")
    with keeping_sizes_symbolic(False):  # it converts the vendor's operators only
        return torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())(graph, example_inputs)


def _acl_graph(name: str) -> Backend:
    def compile_graph(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        vendor.torch_npu()  # registers the backend
        return named_backend(name)(graph, example_inputs)

    return Backend(name, compile_graph, replays=True)


MINDIE = Backend("mindiesd", _mindie)
NAMED = [MINDIE, *(Backend(name, _torchair, replays=True) for name in TORCHAIR), *map(_acl_graph, ACL_GRAPHS)]
