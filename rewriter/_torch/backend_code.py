"""What an AOTAutograd backend has built, in a form that another process can run without that backend or a compiler."""

import ast
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule

from rewriter._torch import pytree

EXAMPLE_INPUTS = object()  # in a pickle, it stands for those of the trace that the code is loaded for
_HELPERS = ("async_compile", "AsyncCompile", "__name__")  # a statement with one of these builds or benchmarks


class BackendCode:
    """Runs as the backend's result does. `stored()` gives what can be pickled of it, or raises with the reason."""

    def __init__(self, outer: GraphModule) -> None:
        self.run: Any = None
        self.rebuilt: Any = None  # what can be pickled instead, where the code cannot do without torch's run time
        self._constants = [x for _, x in outer.named_buffers(remove_duplicate=False)]  # they become the first inputs
        self._shape = _shape_of(outer, len(self._constants))
        self._bare: Bare | None = None

    def __call__(self, *inputs: Any) -> Any:
        return self.run(*inputs)

    def note(self, graph: GraphModule, made: Any) -> None:
        """Called with the graph that AOTAutograd hands on, and what is made of it."""
        context = TracingContext.try_get()
        meta: Any = context and context.fw_metadata
        if not meta or self._bare or meta.num_mutated_inp_runtime_indices or meta.tokens:
            return
        written = list(meta.mutated_graph_handled_indices)
        has_subclasses = any(hasattr(x, "original_subclass") for x in meta.subclass_inp_meta)
        has_subclasses |= any(hasattr(x, "original_subclass") for x in meta.subclass_fw_graph_out_meta)
        # Once an input is written to, a result that should be a view of it is one of a copy.
        if _shape_of(graph) == self._shape and not has_subclasses and not (written and meta.num_outputs_aliased):
            self._bare = Bare(made, written, self._constants)

    def inductors_for_the_cpu(self) -> "Bare | None":
        """Inductor's code without the wrappers, where it needs none."""
        compiled: Any = self._bare and self._bare.run
        devices = getattr(compiled, "device_types", None)  # a graph with no work in it becomes a plain function
        if not self._bare or devices is None or set(devices) - {"cpu"} or compiled.torchbind_constants:
            return None
        return replace(self._bare, run=_unboxed(compiled.current_callable))

    def stored(self) -> Any:
        if self.rebuilt:
            return self.rebuilt
        if not self._bare:
            raise NotImplementedError("its graph needs the help of torch's run time")
        inner = self._bare.run
        return self._bare if isinstance(inner, GraphModule) else replace(self._bare, run=InductorCode.of(inner))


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
        inputs = (*self.constants, *given) if self.constants else given
        if self.written:
            torch.autograd.graph.increment_version([inputs[i] for i in self.written])
        with torch._C._DisableAutocast():
            return self.run(*inputs)


def _unboxed(call: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    return lambda *inputs: call(list(inputs))


@dataclass
class InductorCode:
    """Inductor's own cache needs the compiler even for a hit, and takes seconds to import."""

    source: str
    libraries: Mapping[str, bytes]  # by the name of their kernel
    names: Mapping[str, Any]

    @classmethod
    def of(cls, compiled: Any) -> "InductorCode":
        loaded = compiled.current_callable.__globals__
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
        return _unboxed(namespace["call"])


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
