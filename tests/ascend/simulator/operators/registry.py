"""Attaches a Python function to one of the vendor's operators as its CPU kernel."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from .. import CHIP, calls
from ..chips import SOC_VERSIONS
from .limits import ContractError, require

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Registrations last only as long as their library object.
_LIBRARIES = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("npu", "mindiesd")}


def kernel(
    operator: str,
    chips: Collection[str] = tuple(SOC_VERSIONS),
    arguments_of: Callable[..., Any] | None = None,
) -> Callable[[Kernel], Kernel]:
    """Register the decorated function for `operator` ("namespace::name"), which exists on `chips`.

    The function, or `arguments_of` if it forwards to that, names the arguments that it simulates as the
    vendor's schema spells them. Defaults come from that schema, and other arguments must be left at theirs.
    """
    namespace, name = operator.split("::")
    schema = getattr(getattr(torch.ops, namespace), name).default._schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}

    def register(function: Kernel) -> Kernel:
        simulated = inspect.signature(arguments_of or function).parameters

        def run(*args: Any, **kwargs: Any) -> Any:
            arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            for other in arguments.keys() - simulated.keys():
                if isinstance(arguments[other], torch.Tensor) or arguments[other] != defaults[other]:
                    raise NotImplementedError(f"{name}: the argument {other} is not simulated")
            try:
                require(CHIP in chips, "the operator is not available on this chip")
                with torch.autocast("cpu", enabled=False):
                    result = function(**{parameter: arguments[parameter] for parameter in simulated})
            except ContractError as error:
                error.args = (f"{name} on {CHIP}: {error}",)
                raise
            calls[name] += 1
            return tuple(map(_fresh, result)) if isinstance(result, tuple) else _fresh(result)

        _LIBRARIES[namespace].impl(name, run, "CPU")
        return function

    return register


def _fresh(output: torch.Tensor | int) -> torch.Tensor | int:
    """A device kernel writes to a new contiguous buffer, whatever the strides of its inputs."""
    return output.clone(memory_format=torch.contiguous_format) if isinstance(output, torch.Tensor) else output
