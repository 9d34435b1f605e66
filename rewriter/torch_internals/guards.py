"""Dynamo's guards without the values that they compare with, so that another process can set them up again."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo import output_graph
from torch._guards import Guard, GuardsSet
from torch.fx.experimental import symbolic_shapes

from rewriter.torch_internals.frames import Namespace, Scope, name_of

CAN_STORE = torch.__version__ >= "2.13"
KEY_ORDER = "KEY_ORDER"  # among the kinds of guards; Dynamo keeps these apart


class Watch(NamedTuple):
    kind: str  # such as TYPE_MATCH
    source: str
    attribute: str = ""  # of a HASATTR


def watches(trace: Any) -> Iterator[Watch]:
    for guard in trace.guards:
        if (kind := guard.create_fn_name()) == "HASATTR":
            yield Watch(kind, guard.name, guard.create_fn.keywords["attr"])
        elif kind == "SHAPE_ENV" or "SkipGuardSource" not in repr(guard.originating_source):
            yield Watch(kind, guard.name)
    yield from (Watch(KEY_ORDER, name_of(source)) for source in trace.guard_on_key_order)


def heeds_gradients(trace: Any) -> bool:
    """Whether it may matter to a trace which tensors require gradients."""
    return torch.is_grad_enabled() or any("requires_grad" in (*x.co_names, *x.co_consts) for x in trace.traced_code)


@dataclass
class BlankGuards:
    state: Any
    on_sizes: list[str]

    @classmethod
    def of(cls, trace: Any) -> "BlankGuards":
        """Called once Dynamo has built the trace's own guards."""
        state, blank = trace.dump_guards_state(), GuardsSet()
        blank.inner.update(Guard(x.originating_source, _blank(x.create_fn)) for x in state.guards)
        layouts = {
            source: {name: sizes and [x if type(x) is int else _fixed(x) for x in sizes] for name, sizes in of.items()}
            for source, of in state.input_source_to_sizes_strides.items()
        }
        on_sizes = [text for x in state.guards if x.create_fn_name() == "SHAPE_ENV" for text in x.code_list or ()]
        emptied: Any = {"local_scope": {}, "global_scope": {}, "skip_guards_check": True}
        return cls(
            dataclasses.replace(state, _guards=blank, input_source_to_sizes_strides=layouts, **emptied), on_sizes
        )

    def filled_in(self, code: CodeType, scope: Scope, namespace: Namespace) -> Any:
        """Guards that compare with what this call has. The caller must know that it is what the traced call had."""
        state = dataclasses.replace(self.state, local_scope=dict(scope), global_scope=namespace)
        texts = symbolic_shapes._ShapeGuardsHelper(self.on_sizes)
        on_sizes = dynamo_guards.ShapeCodeParts(texts, texts, None, True, [])
        built = _Holding(code, output_graph.OutputGraphCommon(state), shape_code_parts=on_sizes)
        state.local_scope.clear()
        built.guard_manager.held = built.held  # type: ignore[attr-defined]
        return built.guard_manager


class _Holding(dynamo_guards.CheckFunctionManager):
    """Keeps alive the classes and functions that it compares by address, where Dynamo would watch for their end."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.held: list[object] = []
        super().__init__(*args, **kwargs)

    def id_ref(self, obj: object, obj_str: str) -> int:
        self.held.append(obj)
        return id(obj)


def _blank(create: Any) -> Any:
    if isinstance(create, partial) and "value" in create.keywords:  # a tensor
        return create.func
    return create


def _fixed(size: Any) -> int | None:
    return None if size is None else size.node.maybe_as_int()


def is_run_unseen(function: Any) -> bool:
    """Whether Dynamo calls it without tracing it, and so without guards on what it reads."""
    rules = torch._dynamo.trace_rules
    return rules.is_callable_allowed(function) or rules.is_nonstrict_trace_callable(function)


def is_taken_as_constant(function: Any) -> bool:
    return getattr(function, "_dynamo_marked_constant", False) is True


def dispatch_keys(x: torch.Tensor) -> str:
    """As a guard sees them, which is with this thread's modes applied."""
    keys = torch._C._dispatch_keys(x) | torch._C._dispatch_tls_local_include_set()
    return str(keys - torch._C._dispatch_tls_local_exclude_set())
