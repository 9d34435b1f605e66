"""The functions that users call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from rewriter.backends import CompileFunction
from rewriter.capture.hook_chain import stand_ins
from rewriter.capture.region import Region
from rewriter.capture.session import SESSION, Session
from rewriter.engine.rule import Rule
from rewriter.options import AUTO, Options
from rewriter.review.report import Report, build_report
from rewriter.torch_internals import pytree
from rewriter.trial import copied, leaving_no_trace

_Model = TypeVar("_Model")


def optimize(
    model: _Model,
    platform: str = AUTO,
    *,
    backend: str | CompileFunction = AUTO,
    disable: Iterable[str] = (),
    kernels: Mapping[str, str] | None = None,
    rules: Sequence[Rule] = (),
    chip: str | None = None,
    strict: bool = False,
    check: bool | None = None,
) -> _Model:
    """Rewrites a module, or a diffusers pipeline's transformer, in place. Compiling happens at the first call.

    Args:
        platform: a platform's name, or "auto" for that of the device on which the model is called.
        backend: "auto" (the platform's), "eager" (run the rewritten graph as it is), the name of a
            platform's or torch.compile's backend, or a callable like one.
        disable: names of rules and kernels to leave out.
        kernels: the kernel to use for an op, as in `{"attention": "plain"}`.
        rules: your own rules, for this model alone.
        chip: the chip to choose kernels for, instead of the one that is detected.
        strict: raise RewriteError, instead of warning, when a region cannot be captured or compiled, or is wrong.
        check: compare each graph's first call with the original's. It is on unless $REWRITER_CHECK is 0.
    """
    module = module_of(model)
    options = Options(platform, backend, disable, dict(kernels or {}), rules, chip, strict, check)
    options.platform_for(module.parameters()).set_up(options.target)
    restore(module)
    session = vars(module)[SESSION] = Session(module, options)
    session.install()
    return model


def restore(model: _Model) -> _Model:
    """Undoes `optimize` and frees its graphs. Does nothing to a model that is not optimized."""
    for module in module_of(model).modules():
        if session := vars(module).pop(SESSION, None):
            session.uninstall()
        for stand_in in stand_ins(module):  # those of a block that was copied without its model
            if isinstance(stand_in, Region) and stand_in.session is None:
                stand_in.uninstall()
    return model


def report(model: Any) -> Report:
    """What the calls of an optimized model have rewritten so far, and what they have not."""
    session = vars(module_of(model)).get(SESSION)
    if session is None:
        raise ValueError("this model is not optimized: call rewriter.optimize(model), or use find_matches")
    return build_report(session)


def find_matches(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    platform: str = AUTO,
    **options: Any,
) -> Report:
    """What `optimize` would do with these options. Calls the model once, and leaves it and its inputs as they were.

    The model may be on the meta device, and the platform's packages need not be installed.
    """
    return build_report(try_out(model, args, kwargs, Options(platform, preview=True, **options)))


def try_out(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Options) -> Session:
    module = module_of(model)
    if isinstance(args, torch.Tensor | Mapping):
        raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
    modules = nn.ModuleList([module, *(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, nn.Module))])
    with watching(module, options) as session, leaving_no_trace(modules):
        own_args, own_kwargs = copied((args, kwargs or {}))
        module(*own_args, **own_kwargs)
    return session


@contextmanager
def watching(module: nn.Module, options: Options) -> Iterator[Session]:
    session = Session(module, options)
    try:
        session.install()
        yield session
    finally:
        session.uninstall()


def module_of(model: Any) -> nn.Module:
    module = model if isinstance(model, nn.Module) else getattr(model, "transformer", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module or a pipeline with a transformer, not {type(model).__name__}")
    return module
