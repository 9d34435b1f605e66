"""Every use of a private torch name, so that a new torch release touches one file."""

import dataclasses
import logging
import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config
import torch.nn.attention
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import TorchDynamoException, Unsupported, UserError
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
    is_traceable_wrapper_subclass,
)

__all__ = ["CaptureError", "HigherOrderOperator", "OpOverload", "TorchDispatchMode", "pytree"]

ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast
CaptureError = TorchDynamoException
GRAPH_BREAKS = (Unsupported, UserError)

MAX_LOOP_STEPS = 512
MAX_NODES = 10_000
GRAPH_TOO_LARGE = "the graph is too large to rewrite"
LOOP_TOO_LONG = "the loop is too long to unroll"
LOOP_NEEDS_FIXED_SIZES = "the loop is too long to unroll with symbolic sizes"
_MAX_SYMBOLIC_STEPS = 16  # they make each step ten times as slow to trace
_NO_LIMIT = 1 << 20


@contextmanager
def capture_settings(*, in_pieces: bool) -> Iterator[None]:
    with (
        torch._dynamo.config.patch(
            specialize_float=True,  # keeps every epsilon a constant
            skip_nnmodule_hook_guards=False,  # notices a hook that is added after the first call
            recompile_limit=_NO_LIMIT,  # regions keep their own count, and report reaching it
            accumulated_recompile_limit=_NO_LIMIT,
            suppress_errors=in_pieces,  # once a piece has run, starting again could repeat a side effect
        ),
        # Sizes that are equal by chance stay independent.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


def prepare_trace(is_whole: bool) -> None:
    """Called first in traced code. It ends the trace at a loop of over MAX_LOOP_STEPS steps, or past MAX_NODES."""
    comptime(_prepare_trace)


def when_traced(callback: Callable[[str], None], key: str) -> None:
    """In code that Dynamo traces, calls `callback(key)` during the trace and leaves nothing in the graph."""
    comptime(_call_back)


def _call_back(context: Any) -> None:
    context.get_local("callback").as_python_constant()(context.get_local("key").as_python_constant())


def _prepare_trace(context: Any) -> None:
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    _count_steps(output)
    if context.get_local("is_whole").as_python_constant():
        ignore_bases(output.fake_mode)


def _count_steps(output: Any) -> None:
    # Dynamo unrolls loops and has no limit of its own. The graph object lives for this one trace.
    can_restart = not (torch._dynamo.config.assume_static_by_default or torch._dynamo.config.suppress_errors)
    create_node, steps, frames = output.graph.create_node, Counter[Any](), dict[int, Any]()

    def counting(kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        if len(output.graph.nodes) > MAX_NODES:
            raise TorchDynamoException(GRAPH_TOO_LARGE)
        if kind != "placeholder":
            frame = frames[id(output.current_tx)] = output.current_tx  # kept alive, so that its id stays its own
            instruction = frame.instruction_pointer, str(target)
            steps.update([(frame.f_code, instruction), (id(frame), instruction)])
            taken = steps[frame.f_code, instruction]
            is_item = target is operator.getitem  # one instruction may unpack many, as `zip(q, k, v, g)` does
            if taken > MAX_LOOP_STEPS * (4 if is_item else 1) or (taken == 2 and _steps_ahead(frame) > MAX_LOOP_STEPS):
                raise TorchDynamoException(LOOP_TOO_LONG)
            if steps[id(frame), instruction] > _MAX_SYMBOLIC_STEPS and can_restart and not is_item:
                raise TorchDynamoException(LOOP_NEEDS_FIXED_SIZES)
        return create_node(kind, target, *args, **kwargs)

    output.graph.create_node = counting


def stop_counting(captured: GraphModule) -> None:
    """The count holds Dynamo's frames, and through them the model."""
    vars(captured.graph).pop("create_node", None)


def _steps_ahead(frame: Any) -> int:
    """The most that any `for` loop has left, in this frame or in those that called it."""
    callers = getattr(frame, "parent", None)
    return max([0, *map(_items_left, frame.stack), _steps_ahead(callers) if callers else 0])


def _items_left(variable: Any) -> int:
    fields = getattr(variable, "__dict__", {})
    if generator := fields.get("inline_tracer"):  # such as Dynamo's own enumerate
        return max(map(_items_left, generator.stack), default=0)
    if "iterables" in fields:  # zip and map
        lengths = (
            len(x) - fields.get("index", 0) if isinstance(x, list) else _items_left(x) for x in fields["iterables"]
        )
        return min(filter(None, lengths), default=0)
    if "index" in fields and isinstance(fields.get("items"), list):
        return len(fields["items"]) - fields["index"]
    return fields["len"] if isinstance(fields.get("len"), int) else 0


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


def has_branched_on_sizes(mode: FakeTensorMode) -> bool:
    """Whether the traced code itself has asked about a size or an integer, and not just an operator that it called."""
    guards = mode.shape_env.guards if mode.shape_env else []
    return any("_dynamo" in str(guard.sloc.framework_loc) for guard in guards)


def guard_callable_objects_by_class() -> None:
    """Called in a backend. torch 2.7 asks for the very same attention processor, so each block would compile."""
    if torch.__version__ >= "2.8":
        return
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import UserDefinedObjectVariable

    output: Any = InstructionTranslator.current_tx().output
    # It has traced into these, and guards on whatever it read from them.
    traced = [x.source for x in output.side_effects.id_to_variable.values() if type(x) is UserDefinedObjectVariable]
    for guard in list(output.guards):
        if guard.create_fn is GuardBuilder.FUNCTION_MATCH and guard.originating_source in traced:
            output.guards.inner.remove(guard)
            output.guards.add(guard.originating_source.make_guard(GuardBuilder.TYPE_MATCH))


def dispatch_modes() -> list[TorchDispatchMode]:
    """Those of this thread, such as a FLOP counter or a tracer, that want to see every operator."""
    return [torch._C._get_dispatch_stack_at(depth) for depth in range(torch._C._len_torch_dispatch_stack())]


# Entering a mode by `with` would also set flags that all threads share.
push_dispatch_mode, pop_dispatch_mode = _push_mode, _pop_mode


def is_transforming() -> bool:
    """Whether forward-mode gradients, or one of torch.func's transforms such as vmap, are under way."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._functorch.peek_interpreter_stack() is not None


def is_transform(target: Any) -> bool:
    """Whether a call in one of Dynamo's graphs starts one of those."""
    return getattr(target, "__name__", "").endswith(("_increment_nesting", "enter_dual_level"))


def enables_gradients(node: Any) -> bool:
    return node.target is torch._C._set_grad_enabled and bool(node.args[0])


def sets_data(target: Any) -> bool:
    """Whether a call in one of Dynamo's graphs is part of `x.data = y`."""
    return "version_count" in getattr(target, "__name__", "")


def has_function_override(x: Any) -> bool:
    """Whether a tensor's class has a `__torch_function__` that Dynamo traces into, so that it must not run again."""
    is_subclass = isinstance(x, torch.Tensor) and type(x) not in (torch.Tensor, torch.nn.Parameter)
    return is_subclass and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


without_function_overrides = torch._C.DisableTorchFunctionSubclass
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]  # Dynamo's `x.data`
SET_SDPA_BACKENDS, sdpa_backends = torch.nn.attention._sdpa_kernel, torch.nn.attention._cur_sdpa_kernel_backends


def has_function_mode() -> bool:
    return torch._C._len_torch_function_stack() > 0


def forget_compiled(code: CodeType) -> None:
    torch._dynamo.reset_code(code)


def as_fakes(example_inputs: Sequence[Any]) -> list[Any]:
    """A backend's inputs in its own fake mode, with the symbolic sizes that Dynamo gave them."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in example_inputs]


@contextmanager
def symbolically(fake: torch.Tensor) -> Iterator[None]:
    """For calls on fakes outside a trace. Without the Python dispatcher, some operators take only concrete sizes."""
    with fake_mode([fake]), enable_python_dispatcher():
        yield


@contextmanager
def retracing(mode: FakeTensorMode) -> Iterator[None]:
    """For more work on a graph's fakes once it has been compiled, when no guard can be added any more."""
    shapes = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with shapes, torch.inference_mode(False), torch.no_grad():
        yield


def adjust_fake_results(mode: FakeTensorMode, adjust: Callable[[OpOverload, Any, Any], Any]) -> None:
    """In this mode alone, each operator gives `adjust(operator, arguments, result)`."""
    dispatch, is_inner = mode.dispatch, False

    def adjusting(operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        nonlocal is_inner
        if is_inner:  # what comes of a decomposition goes into a cache that all modes share
            return dispatch(operator, types, args, kwargs or {})
        is_inner = True
        try:
            result = dispatch(operator, types, args, kwargs or {})
            return adjust(operator, (args, kwargs), result) if isinstance(operator, OpOverload) else result
        finally:
            is_inner = False

    mode.dispatch = adjusting  # type: ignore[method-assign, assignment]


def set_tracing_kernel(op: OpOverload, key: torch.DispatchKey, kernel: Callable[..., Any] | None) -> None:
    """A kernel that only tracers use, in every thread. None takes it away again."""
    if kernel is None:
        del op.py_kernels[key]
    else:
        op.py_kernels[key] = kernel
    op._dispatch_cache.clear()


def tracing_kernel(op: OpOverload, key: torch.DispatchKey) -> Callable[..., Any] | None:
    return op.py_kernels.get(key)


def call_at(key: torch.DispatchKey, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Calls the C++ kernel that is registered for this key."""
    return op._op_dk(key, *args, **kwargs)


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


WEIGHT_NORM = torch.ops.aten._weight_norm.default


def fake_mode(values: Sequence[Any]) -> FakeTensorMode:
    return detect_fake_mode(values) or FakeTensorMode()


def inner_tensor_paths(x: Any) -> list[str]:
    """The dotted names of the plain tensors inside a wrapper subclass."""
    if not is_traceable_wrapper_subclass(x):
        return []
    names = [name for name in x.__tensor_flatten__()[0] if isinstance(getattr(x, name), torch.Tensor)]
    return [".".join([name, *rest.split()]) for name in names for rest in inner_tensor_paths(getattr(x, name)) or [""]]


def outside_tracing() -> AbstractContextManager[Any]:
    """Operators run on real tensors in here, even in the middle of a trace."""
    return _disable_current_modes()


def is_fake(x: Any) -> bool:
    return isinstance(x, FakeTensor)


def is_ordinary(fake: torch.Tensor) -> bool:
    """Whether a fake stands for a dense tensor of no special class, whose memory a kernel may read."""
    return type(fake) in (FakeTensor, torch.Tensor) and fake.layout == torch.strided


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor."""
    return tensor._version


def size_symbols(size: torch.SymInt) -> list[str]:
    return sorted(map(str, size.node.expr.free_symbols))


def size_function(size: torch.SymInt) -> Callable[..., int]:
    """`size` as a function of the values of its `size_symbols`."""
    expr = size.node.expr
    symbols = sorted(expr.free_symbols, key=str)

    def evaluate(*values: int) -> int:
        return int(expr.subs(dict(zip(symbols, values, strict=True))))

    return evaluate


def called_targets(graph: Graph) -> set[Any]:
    table = graph._find_nodes_lookup_table.table
    return {target for (op, target), nodes in table.items() if op == "call_function" and nodes}


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def size_hint(size: Any) -> Any:
    """What a symbolic number was on the call that was traced. Asking adds no guard."""
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.hint if is_symbolic else size


def named_backend(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def inductor(graph: GraphModule, example_inputs: Sequence[Any], keep_roundings: bool) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    settings = {
        "freezing": False,  # weights stay inputs, so that LoRA and offload are seen
        "fallback_random": True,  # the same random numbers as eager
        "emulate_precision_casts": keep_roundings,
    }
    return compile_fx(graph, example_inputs, config_patches=settings)  # type: ignore[return-value]


def onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gelu: bool) -> torch.Tensor:
    epilogue: tuple[Any, ...] = ("gelu", [], "tanh") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, *epilogue)


def gpu_sdpa(
    library: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, causal: bool
) -> torch.Tensor:
    """One of the operators that SDPA chooses from: "cudnn", "flash" or "efficient"."""
    options = {} if library == "flash" else {"attn_bias": None, "compute_log_sumexp": False}
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{library}_attention")
    return operator(query, key, value, is_causal=causal, scale=scale, **options)[0]


def addmm_gelu(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """On a GPU the GELU is the tanh form, in cuBLASLt's epilogue. On the CPU it would be the erf form."""
    return torch._addmm_activation(bias, a, b, use_gelu=True)


def cpu_has_bf16_dot() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


METADATA_ASSERTION = torch.ops.aten._assert_tensor_metadata.default  # torch.export puts one before each cast


def hook_counts(module: torch.nn.Module) -> tuple[int, int]:
    return len(module._forward_pre_hooks), len(module._forward_hooks)


def calling_frame(frame: Any) -> Any:
    """The frame of the module's call that a hook with this frame runs in."""
    while frame.f_back and frame.f_code is not torch.nn.Module._call_impl.__code__:
        frame = frame.f_back
    return frame


def module_call(frame: Any) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]] | None:
    """The module, arguments and keywords, if this Python frame is that of a module's call."""
    if frame.f_code is not torch.nn.Module._call_impl.__code__:
        return None
    return frame.f_locals["self"], frame.f_locals["args"], frame.f_locals["kwargs"]


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile(module)`."""
    return unwrapped(module._orig_mod) if isinstance(module, torch._dynamo.OptimizedModule) else module


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Undoes, in place, `torch.compile` of a module, of its `forward` and of its parts, and `Module.compile`."""
    module = unwrapped(module)
    state = vars(module)
    state.pop("_compiled_call_impl", None)
    if hasattr(state.get("forward"), "_torchdynamo_orig_callable"):
        state["forward"] = state["forward"]._torchdynamo_orig_callable
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = uncompiled(child)
    return module


@contextmanager
def quiet_onnx_exporter() -> Iterator[None]:
    """Drops what torch.onnx says on every call: that torchvision is missing, and that its own code is deprecated."""

    def is_news(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in record.getMessage()

    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        logger.removeFilter(is_news)
