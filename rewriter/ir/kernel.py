"""A kernel: one way to run an op on a platform."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from torch.fx import Node

from rewriter._torch import OpOverload
from rewriter._torch.operators import body_of
from rewriter.ir.edit import replace
from rewriter.ir.nodes import arguments, defaults, value
from rewriter.ir.refusal import NoGain, Refusal, require_not_false
from rewriter.ops.op import Op
from rewriter.stored.pickles import saved_as


def _always(*args: Any, **kwargs: Any) -> None:
    pass


@dataclass(frozen=True)
class Kernel:
    """The functions take the op's arguments. The two checks get fake tensors, and decline through `require`.

    A function whose parameters have the op's names gets its arguments by name, and any other gets them in order.
    """

    name: str
    op: Op | OpOverload
    run: Callable[..., Any] | None  # None in a preview on a machine that lacks the platform's packages
    check: Callable[..., None] = _always  # its contract
    worthwhile: Callable[..., None] = _always  # a preference, which a user's choice of this kernel overrides
    approximation: str = ""  # how it differs from the op; it is then used only when asked for by name

    @property
    def target(self) -> OpOverload:
        return self.op.target if isinstance(self.op, Op) else self.op

    @property
    def op_name(self) -> str:
        return self.op.name if isinstance(self.op, Op) else self.op.__name__.partition(".")[0]

    def concerns(self, node: Node) -> bool:
        return node.target == self.target

    def apply(self, node: Node) -> None:
        """Replaces the node, or refuses."""
        given = named(self, list(arguments(node).values()))
        require_suited(self, value(given))
        if run := self.run:
            replace(node, lambda given: call_with(run, given), given)

    def chosen(self) -> "Kernel":
        return dataclasses.replace(self, worthwhile=_always)

    def declining(self, refusal: Refusal) -> "Kernel":
        def decline(*args: Any) -> None:
            raise type(refusal)(refusal.reason)

        return _Declining(self.name, self.op, None, decline, original=self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not Kernel:
            return super().__reduce_ex__(protocol)
        return saved_as("kernel", {name: field for name, field in vars(self).items() if field is not _always})

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update({"check": _always, "worthwhile": _always, **state})


class TimedKernel(Kernel):
    """Stands against a tuned library of PyTorch's own, and so is used only where it has been timed and has won."""


class Epilogue(TimedKernel):
    """Runs a linear itself, with the next step as its epilogue. So it gives way to a user's kernel for linears."""


@dataclass(frozen=True, kw_only=True)
class _Declining(Kernel):
    original: Kernel

    def concerns(self, node: Node) -> bool:
        return self.original.concerns(node)


def parameters(kernel: Kernel) -> list[str]:
    return kernel.op.parameters if isinstance(kernel.op, Op) else list(defaults(kernel.op))


def named(kernel: Kernel, args: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(parameters(kernel), args, strict=False))


def require_suited(kernel: Kernel, fakes: Mapping[str, Any]) -> None:
    require_not_false(call_with(kernel.check, fakes))
    try:
        require_not_false(call_with(kernel.worthwhile, fakes))
    except Refusal as refusal:
        raise NoGain(refusal.reason) if type(refusal) is Refusal else refusal from None


def suits(kernel: Kernel, args: Sequence[Any]) -> bool:
    """Whether it would take a call. One that is broken counts as unsuited."""
    try:
        require_suited(kernel, named(kernel, args))
    except Exception:
        return False
    return True


def call_with(function: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    return function(**given) if _takes_by_name(_signature(function), list(given)) else function(*given.values())


def require_callable(kernel: Kernel) -> None:
    """Raises TypeError, with what to write, unless each of its functions clearly takes the op's arguments."""
    names = parameters(kernel)
    for role in ("run", "check", "worthwhile"):
        wanted = f"`{role}` of the kernel {kernel.name} must be a function of ({', '.join(names)})"
        if not callable(function := getattr(kernel, role)):
            raise TypeError(wanted)
        signature = _signature(function)
        takes_in_order = _binds(signature, *names) and not _misplaces(signature, names)
        if not takes_in_order and not _takes_by_name(signature, names):
            raise TypeError(
                f"{wanted}, or of some of these and `**_`, but it takes ({', '.join(signature.parameters)})"
            )


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """It looks through custom operators, and through decorators that pass everything on, such as `torch.no_grad`."""
    try:
        own = inspect.signature(body_of(function), follow_wrapped=False)
        passes_on = [p.kind for p in own.parameters.values()] == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]
        return inspect.signature(body_of(function)) if passes_on else own
    except ValueError:  # a function in C, such as torch.sin
        return inspect.signature(_always)


def _takes_by_name(signature: inspect.Signature, names: Sequence[str]) -> bool:
    """Where the order serves too and contradicts no name, it is used, since it gives each parameter a value."""
    by_order_will_do = _binds(signature, *names) and not _misplaces(signature, names)
    return not by_order_will_do and _binds(signature, **dict.fromkeys(names))


def _binds(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        return bool(signature.bind(*args, **kwargs))
    except TypeError:
        return False


def _misplaces(signature: inspect.Signature, names: Sequence[str]) -> bool:
    """Whether a call in order would give a parameter with one of the op's names anything but that argument."""
    return any(
        p.name in names and (p.kind == p.KEYWORD_ONLY or names.index(p.name) != position)
        for position, p in enumerate(signature.parameters.values())
    )
