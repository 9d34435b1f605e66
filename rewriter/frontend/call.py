"""One call of a region, as Dynamo's backend and the compiled graphs get to know it."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.fx import GraphModule

from rewriter._torch import pytree
from rewriter.cache.artifact import Artifact
from rewriter.cache.artifacts import Cache, OpenFloats
from rewriter.cache.disk import digest
from rewriter.frontend.adapters import Naming
from rewriter.frontend.glue import Recording
from rewriter.lossy.switches import Switches
from rewriter.numerics.bisection import Culprit
from rewriter.numerics.check import Compiled
from rewriter.options import Options
from rewriter.parallel.turn import Turn
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import Compile, Plan


@dataclass
class CompileContext:
    """What the compiles of one class of region, in one model, have in common."""

    options: Options
    cache: Cache
    switches: Switches | None
    faults: dict[Culprit, str] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # with what others' code makes of a graph, by those without
    searched: WeakValueDictionary[Hashable, Plan] = field(default_factory=WeakValueDictionary)  # of recordings


class Band(NamedTuple):
    """Calls from some size on have traces of their own, and so can have graphs that were tuned for them."""

    start: int = 0
    serial: int = 0

    def beyond(self, limit: int) -> "Band":
        return Band(limit) if limit > self.start else Band(self.start, self.serial + 1)


@dataclass
class Tracing:
    """From a call's first trace to its end."""

    held: ExitStack
    may_compile: bool
    start: float
    cause: str  # why no earlier graph fitted
    naming: Naming
    # For the backend, about the frame that is being traced:
    function: str = ""
    until_a_compile: ExitStack = field(default_factory=ExitStack)
    open_floats: frozenset[str] = frozenset()
    earlier_floats: OpenFloats = field(default_factory=list)
    more_integers: set[str] = field(default_factory=set)  # that were open in other graphs, and are not here
    # From it:
    captured: list[GraphModule] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    branches_on_sizes: bool = False
    was_refused: bool = False  # a graph was not there, and could not be compiled
    has_traced: bool = False


class Call:
    """Most calls set none of these, and so pay for none."""

    # How this try runs:
    in_pieces: bool = False
    band: Band = Band()
    is_ahead: bool = False  # it only makes the graph for the next call
    has_waited: bool = False  # for other threads' traces
    cause: str = ""  # of a trace, if it is known beforehand
    around: Recording | None = None  # of the code that has called the region
    recording: Recording | None = None  # the one that is told of its graphs
    turn: Turn | None = None  # of a block on several ranks
    # What has come of it:
    graphs: tuple[Compiled, ...] = ()  # those that ran, in order
    tracing: Tracing | None = None
    to_store: tuple[Artifact, ...] = ()
    outgrown: int = 0  # the size from which a graph no longer suits
    outdated: str = ""  # why the traces are to be made again
    traces: int = 0  # but for those that stored code has served
    branches_on_sizes: bool = False  # other sizes may take the code another way
    compiles: tuple[Compile, ...] = ()
    failures: tuple[tuple[Hashable, Fallback], ...] = ()  # to capture
    fallbacks: tuple[Fallback, ...] = ()
    late: Fallback | None = None

    def __init__(self, region: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.region, self.module, self.forward, self.args, self.kwargs = region, region.module, forward, args, kwargs
        self.tracer = region.shared.tracer(self.module)
        self.context: CompileContext = self.tracer.context
        self.size = size_of(args) + (size_of(kwargs.values()) if kwargs else 0)  # the activations among its arguments

    @property
    def path(self) -> str:
        return self.region.path

    @property
    def is_block(self) -> bool:
        return self.region.is_block

    @property
    def title(self) -> str:
        return self.path or type(self.module).__name__

    @cached_property
    def kind(self) -> str:
        """Blocks are alike if this is. It holds no adapter's name, and is the same in every process."""
        return digest(type(self.module).__name__, [(tuple(x.shape), x.dtype) for x in self.module.parameters()])

    @property
    def plane(self) -> Sequence[int]:
        """The height and width of its first argument, if that is a picture or a video."""
        x = self.args[0] if self.args else None
        return x.shape[-2:] if type(x) is Tensor and x.dim() >= 4 and not x.is_nested else ()

    def signature(self) -> Hashable:
        """Calls with one signature are likely to fare alike under Dynamo."""
        return self.region.signature(self.forward, self.args, self.kwargs)

    def parameters(self) -> tuple[str, ...]:
        code = getattr(self.forward, "__code__", None)
        return code.co_varnames[: code.co_argcount] if code else ()

    def names(self) -> dict[int, str]:
        """What the model's author calls each submodule, weight and argument, by `id`."""
        module = self.module
        named = [*module.named_modules(), *module.named_parameters(), *module.named_buffers()]
        for name, argument in (*zip(self.parameters()[1:], self.args, strict=False), *self.kwargs.items()):
            items: Iterable[tuple[Any, Any]] = enumerate(argument) if isinstance(argument, tuple | list) else ()
            items = argument.items() if type(argument) is dict else items
            named += [(name, argument), *((f"{name}.{index}", item) for index, item in items)]
        return {id(thing): name for name, thing in reversed(named)}

    def source(self) -> str:
        code = getattr(inspect.unwrap(type(self.module).forward), "__code__", Call.source.__code__)
        return f"{code.co_filename}:{code.co_firstlineno}"


def tensors_of(*values: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def sizes_of(*values: Any) -> Hashable:
    return tuple(x.shape for x in tensors_of(*values))


def size_of(values: Iterable[Any], depth: int = 4) -> int:
    """This is on every call's way, where a pytree would take too long. Some models pass tensors in a dataclass."""
    size = 0
    for x in values:
        if type(x) is Tensor or (isinstance(x, Tensor) and not isinstance(x, nn.Parameter)):
            size += x.numel()
        elif x is None or not depth:
            continue
        elif isinstance(x, (tuple, list, dict)):
            size += size_of(x.values() if isinstance(x, dict) else x, depth - 1)
        elif is_dataclass(x):
            size += size_of(getattr(x, "__dict__", {}).values(), depth - 1)
    return size


def at_the_limit(limit: int, cause: str, of: str = "compiles") -> Fallback:
    why = f"it has had its {limit} {of}" if limit else "compiling is forbidden"
    reason = f"{why} (`max_compiles`), so a call that no graph fits runs as written"
    return Fallback(Kind.RECOMPILES, f"{reason}: {cause}" if cause else reason)


current_call: ContextVar[Call] = ContextVar("current_call")
