"""Dynamo's settings, and adjustments to the guards that it makes."""

import dataclasses
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
import torch.compiler.config
import torch.fx.experimental._config as shape_config
from torch._dynamo import pgo, trace_rules
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import ListVariable, VariableTracker
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils.weak import WeakIdRef

from rewriter._torch.frames import compile_lock, name_of
from rewriter._torch.modules import written_class

GRAPH_BREAKS = (Unsupported, UserError)
_NO_LIMIT = 1 << 20
_NO_PROFILER_MARKS: Any = {"record_runtime_overhead": False} if torch.__version__ >= "2.8" else {}  # on each call
_NO_WEAK_REFERENCES: Any = {
    x: True for x in ["invalidate_compile_context_weakrefs"] if hasattr(torch._dynamo.config, x)
}
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]  # Dynamo's `x.data`


@contextmanager
def capture_settings(
    code: CodeType, symbolic_sizes: bool, open_floats: bool, open_integers: Collection[str]
) -> Iterator[None]:
    """For one trace. The integers are given by their sources."""
    patterns = open_integers if torch.__version__ < "2.8" else [f"{re.escape(source)}$" for source in open_integers]
    sources = [torch.compiler.config.dynamic_sources, *(x for x in patterns if not re.search("[, ]", x))]
    with (
        torch._dynamo.config.patch(
            assume_static_by_default=not symbolic_sizes,
            automatic_dynamic_shapes=False,  # a graph would depend on the calls before it, and so miss the cache
            specialize_float=not open_floats,  # keeps every epsilon a constant
            skip_nnmodule_hook_guards=False,  # notices a hook that is added after the first call
            recompile_limit=_NO_LIMIT,  # regions keep their own count, and report reaching it
            accumulated_recompile_limit=_NO_LIMIT,
            suppress_errors=False,
            skip_tensor_guards_with_matching_dict_tags=False,  # a weight may become another in place
            **_NO_PROFILER_MARKS,
            **_NO_WEAK_REFERENCES,
        ),
        torch.compiler.config.patch(dynamic_sources=",".join(filter(None, sources))),  # type: ignore[attr-defined]
        torch._inductor.config.patch(freezing=False),  # Dynamo would make the weights constants
        # Sizes that are equal by chance stay independent.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        _all_have_changed(code) if open_floats and torch.__version__ < "2.10" else nullcontext(),
    ):
        yield


@contextmanager
def _all_have_changed(code: CodeType) -> Iterator[None]:
    """An older Dynamo leaves a float open only if its own record says that it has had two values."""
    record = pgo.get_code_state()[pgo.CodeId.make(code)]
    earlier = record.automatic_dynamic
    record.automatic_dynamic = defaultdict(lambda: pgo.FrameStateSizeEntry(scalar=pgo.auto_dynamic))
    try:
        yield
    finally:
        record.automatic_dynamic = earlier


def opaque_function_behind(error: BaseException) -> int | None:
    """The `id` of a function under `allow_in_graph` that has failed on fake tensors, if that is the error."""
    found = re.search(r"call_function <function \S+ at (0x[0-9a-fA-F]+)>", str(error))
    return int(found[1], 16) if found and int(found[1], 16) in trace_rules._allowed_callable_ids else None


@contextmanager
def tracing_into(functions: Collection[int]) -> Iterator[None]:
    """For one trace, as if these had never been given to `allow_in_graph`."""
    with compile_lock if functions else nullcontext():
        allowed: Any = trace_rules._allowed_callable_ids
        taken = [x for x in functions if x in allowed]
        for function in taken:
            allowed.remove(function)
        try:
            yield
        finally:
            for function in taken:
                allowed.add(function)


def source_of_float(read: Any) -> str:
    """Of one that a graph reads from its input."""
    return name_of(read.args[0].meta["grapharg"].source)


def when_traced(callback: Callable[[str], None], key: str) -> None:
    """In code that Dynamo traces, calls `callback(key)` during the trace and leaves nothing in the graph."""
    comptime(_call_back)


def _call_back(context: Any) -> None:
    context.get_local("callback").as_python_constant()(context.get_local("key").as_python_constant())


def ignore_bases(mode: FakeTensorMode) -> None:
    """Dynamo would guard on what each input is a view of, which differs between the first block and the rest."""
    describer = mode.fake_tensor_converter.meta_converter.describer
    describe = describer.describe_tensor

    def describe_alone(x: torch.Tensor, **options: Any) -> Any:
        described = describe(x, **options)
        if type(x) is not torch.Tensor or not described.is_view or x.requires_grad or x.layout != torch.strided:
            return described
        return dataclasses.replace(described, is_view=False, base=None, view_func=None, creation_meta=None)

    describer.describe_tensor = describe_alone  # type: ignore[method-assign, assignment]


def ignore_unread_items(output: Any) -> None:
    """Dynamo would guard on every item of a list that is written to, such as a cache that all layers share."""
    finish = output.compile_subgraph

    def finishing(*args: Any, **kwargs: Any) -> Any:
        for x in output.side_effects.id_to_variable.values():
            if type(x) is ListVariable:
                x.items[:] = [_Unread(source=y.source) if not y.is_realized() and y.source else y for y in x.items]
        del output.compile_subgraph
        return finish(*args, **kwargs)

    output.compile_subgraph = finishing


class _Unread(VariableTracker):
    def reconstruct(self, codegen: Any) -> None:
        codegen(self.source)


def drop_guards_on_bases(mode: FakeTensorMode) -> None:
    """Called in a backend. Dynamo tracks the sizes of a view's base, even of one that `ignore_bases` has hidden."""
    shapes: Any = mode.shape_env
    if not shapes or not shapes.tracked_fakes:
        return
    # An input may be such a base too. The backend finds its symbols only through the context that made them.
    contexts, first = TracingContext.get().tensor_to_context, dict[int, Any]()
    made_by = {id(x.symbolic_context): first.setdefault(id(x.fake), x.symbolic_context) for x in shapes.tracked_fakes}
    for real, context in list(contexts.items()):
        contexts[real] = made_by.get(id(context), context)
    alone = [x.source for x in shapes.tracked_fakes if isinstance(x.fake, FakeTensor) and not x.fake._is_view()]
    bases = [x for x in shapes.tracked_fakes if getattr(x.source, "member", "") == "_base" and x.source.base in alone]
    in_use = {symbol for guard in shapes.guards for symbol in guard.expr.free_symbols} | set(shapes.replacements)
    idle = {id(x) for x in bases if in_use.isdisjoint(free_symbols(x.fake))}
    shapes.tracked_fakes[:] = [x for x in shapes.tracked_fakes if id(x) not in idle]


@contextmanager
def leaving_no_weak_references(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Around a trace. `swap_tensors` refuses a tensor that has one, and Dynamo clears only its last try's tables."""
    before = {id(ref): ref for x in tensors for ref in weakref.getweakrefs(x)}
    try:
        yield
    finally:
        for ref in [ref for x in tensors for ref in weakref.getweakrefs(x) if id(ref) not in before]:
            if type(ref) is WeakIdRef and ref.__callback__ is not None:
                ref.__callback__(ref)  # which takes it out of its table


def forget_fakes(mode: FakeTensorMode) -> None:
    """Once a trace has its guards. Fakes hold their symbols through C++, where the collector cannot see the cycle."""
    if mode.shape_env and mode.shape_env.tracked_fakes:
        mode.shape_env.tracked_fakes.clear()


def has_branched_on_sizes(mode: FakeTensorMode) -> bool:
    """Whether the traced code itself has asked about a size or an integer, and not just an operator that it called."""
    guards = mode.shape_env.guards if mode.shape_env else []
    return any("_dynamo" in str(guard.sloc.framework_loc) for guard in guards)


def guard_callable_objects_by_class() -> None:
    """Called in a backend. torch 2.7 asks for the very same attention processor, so each block would compile."""
    if torch.__version__ >= "2.8":
        return
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import UserDefinedObjectVariable

    output: Any = InstructionTranslator.current_tx().output
    # It has traced into these, and guards on whatever it read from them.
    traced = [x.source for x in output.side_effects.id_to_variable.values() if type(x) is UserDefinedObjectVariable]
    for guard in list(output.guards):
        if guard.create_fn is GuardBuilder.FUNCTION_MATCH and guard.originating_source in traced:
            output.guards.inner.remove(guard)
            output.guards.add(guard.originating_source.make_guard(GuardBuilder.TYPE_MATCH))


def guard_parametrized_by_kind() -> None:
    """Called in a backend. Each parametrized module has a class of its own, so each block would be traced."""
    guards = TracingContext.get().guards_context.dynamo_guards
    for guard in [x for x in guards if x.create_fn is GuardBuilder.TYPE_MATCH]:
        guards.inner.remove(guard)
        guards.add(dataclasses.replace(guard, create_fn=_class_match, _hash=None), collect_debug_stack=False)


def _class_match(builder: Any, guard: Any) -> None:
    try:
        kind = type(builder.get(guard))
    except TypeError:  # an older one takes the name
        kind = type(builder.get(guard.name))
    if written_class(kind) is kind:
        builder.TYPE_MATCH(guard)
        return
    members = _members(kind)

    def holds(x: Any) -> bool:
        return type(x).__bases__ == kind.__bases__ and _members(type(x)) == members

    manager = builder.get_guard_manager(guard)
    stack = [None] if "arg2" in manager.add_lambda_guard.__doc__ else []  # newer ones take the user's
    manager.add_lambda_guard(holds, [f"___check_type_id({guard.name}, 0)"], *stack)


def _members(kind: type) -> dict[str, Any]:
    return {name: getattr(getattr(x, "fget", x), "__code__", x) for name, x in vars(kind).items()}


def is_transform(target: Any) -> bool:
    """Whether a call in one of Dynamo's graphs starts one of those."""
    return getattr(target, "__name__", "").endswith(("_increment_nesting", "enter_dual_level"))


def vmap_step(target: Any) -> int:
    """1 for a call that starts a `vmap`, -1 for one that ends it, and 0 for any other."""
    return {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}.get(getattr(target, "__name__", ""), 0)


def enables_gradients(node: Any) -> bool:
    return node.target is torch._C._set_grad_enabled and bool(node.args[0])


def sets_data(target: Any) -> bool:
    """Whether a call in one of Dynamo's graphs is part of `x.data = y`."""
    return "version_count" in getattr(target, "__name__", "")


def forget_compiled(code: CodeType) -> None:
    torch._dynamo.reset_code(code)


def as_fakes(example_inputs: Sequence[Any]) -> list[Any]:
    """A backend's inputs in its own fake mode, with the symbolic sizes that Dynamo gave them."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in example_inputs]


def traced_code() -> list[CodeType]:
    """The functions that the trace under way has gone through. An old torch does not tell."""
    return list(getattr(TracingContext.try_get(), "traced_code", ()))
