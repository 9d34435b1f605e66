"""What an AOTAutograd backend has built, in a form that another process can run without that backend or a compiler."""

import ast
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule

from rewriter.torch_internals import pytree

_HELPERS = ("async_compile", "AsyncCompile", "__name__")  # a statement with one of these builds or benchmarks


class Built:
    """Runs as the backend's result does. `bare()` gives what can be stored of it, or raises with the reason."""

    def __init__(self, outer: GraphModule) -> None:
        self.run: Any = None
        self._constants = [x for _, x in outer.named_buffers(remove_duplicate=False)]  # they become the first inputs
        self._shape, self._why_not = _shape_of(outer, len(self._constants)), "the backend made no single graph"
        self._inner: Any = None
        self._written: list[int] = []

    def __call__(self, *inputs: Any) -> Any:
        return self.run(*inputs)

    def note(self, graph: GraphModule, made: Any) -> None:
        """Called with the graph that AOTAutograd hands on, and what is made of it."""
        context = TracingContext.try_get()
        meta: Any = context and context.fw_metadata
        is_bare = meta and not (meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased or meta.tokens)
        metas = [*meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta] if is_bare else []
        if not is_bare or _shape_of(graph) != self._shape or any(hasattr(x, "original_subclass") for x in metas):
            self._why_not = "its graph returns a view of an input, or needs other help from torch's run time"
        elif self._inner is None:
            self._inner, self._written = made, list(meta.mutated_graph_handled_indices)

    def bare(self) -> "Bare":
        if self._inner is None:
            raise NotImplementedError(self._why_not)
        is_a_graph = isinstance(self._inner, GraphModule)
        return Bare(self._inner if is_a_graph else InductorCode.of(self._inner), self._written, self._constants)


def _shape_of(module: GraphModule, constants: int = 0) -> tuple[int, int]:
    graph = module.graph
    return constants + len(graph.find_nodes(op="placeholder")), len(pytree.tree_leaves(graph.output_node().args))


@dataclass
class Bare:
    """The little that AOTAutograd's wrappers do around an inference graph."""

    run: Any
    written: Sequence[int]
    constants: Sequence[torch.Tensor]

    def __call__(self, *given: Any) -> Any:
        inputs = (*self.constants, *given)
        if self.written:
            torch.autograd.graph.increment_version([inputs[i] for i in self.written])
        with torch._C._DisableAutocast():
            return self.run(*inputs)


@dataclass
class InductorCode:
    """Inductor's own cache needs the compiler even for a hit, and takes seconds to import."""

    source: str
    libraries: Mapping[str, bytes]  # by the name of their kernel
    names: Mapping[str, Any]

    @classmethod
    def of(cls, compiled: Any) -> "InductorCode":
        from torch._inductor.codecache import PyCodeCache

        if set(compiled.device_types) - {"cpu"} or compiled.torchbind_constants:
            raise NotImplementedError("only Inductor's code for the CPU can be stored")
        loaded = vars(PyCodeCache.load_by_key_path(compiled.cache_key, compiled.write_to_disk()))
        body = ast.parse(compiled.source_code).body
        kernels = re.findall(r"^(\w+) = async_compile\.", compiled.source_code, re.MULTILINE)
        kept = [x for x in body if _reads(x).isdisjoint(_HELPERS) and not _is_for_benchmarks(x)]
        needed = {name for x in kept for name in _reads(x)} - {"extern_kernels"}
        kept = [x for x in kept if not isinstance(x, ast.ImportFrom) or needed & {y.asname or y.name for y in x.names}]
        attributes = [y for x in kept for y in ast.walk(x) if isinstance(y, ast.Attribute)]
        called = {x.attr for x in attributes if getattr(x.value, "id", "") == "extern_kernels"}
        extern = SimpleNamespace(**{name: getattr(loaded["extern_kernels"], name) for name in called})
        libraries = {name: Path(loaded[name].__self__.__file__).read_bytes() for name in kernels}
        return cls("\n".join(map(ast.unparse, kept)), libraries, {**compiled.constants, "extern_kernels": extern})

    def loaded(self, as_file: Callable[[bytes], Path]) -> Callable[..., Any]:
        namespace = {**self.names, **{name: _kernel(as_file(data)) for name, data in self.libraries.items()}}
        exec(compile(self.source, "<inductor>", "exec"), namespace)
        call = namespace["call"]
        return lambda *inputs: call(list(inputs))


def _reads(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _is_for_benchmarks(statement: ast.stmt) -> bool:
    return getattr(statement, "name", "") in ("get_args", "benchmark_compiled_module")


def _kernel(path: Path) -> Any:
    """As Inductor loads one, with the same variable."""
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    name = f"{path.name}.kernel"
    spec = spec_from_loader(name, ExtensionFileLoader(name, str(path)))
    assert spec
    return module_from_spec(spec).kernel
