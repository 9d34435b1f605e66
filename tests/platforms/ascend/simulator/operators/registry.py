"""Attaches a Python function to one of the vendor's operators as its CPU kernel."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .. import CHIP, calls
from ..chips import FAMILIES
from .limits import ContractError, require

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Kernel:
    function: Callable[..., Any]
    chips: Collection[str]
    simulated: Collection[str]  # the arguments that it looks at


_KERNELS: dict[str, dict[str, _Kernel]] = {"npu": {}, "mindiesd": {}}
_LIBRARIES: list[torch.library.Library] = []  # registrations last only as long as their library object


def kernel(
    operator: str, chips: Collection[str] = FAMILIES, arguments_of: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """Declare the decorated function as the arithmetic of `operator` ("namespace::name"), which exists on `chips`.

    The function, or `arguments_of` if it forwards to that, names the arguments that it simulates as the
    vendor's schema spells them. Defaults come from that schema, and other arguments must be left at theirs.
    """
    namespace, name = operator.split("::")

    def declare(function: Function) -> Function:
        _KERNELS[namespace][name] = _Kernel(function, chips, inspect.signature(arguments_of or function).parameters)
        return function

    return declare


def register(namespace: str) -> None:
    """Register the kernels of those operators that the installed release has."""
    _LIBRARIES.append(library := torch.library.Library(namespace, "IMPL"))
    for name, declared in _KERNELS[namespace].items():
        if operator := getattr(getattr(torch.ops, namespace), name, None):
            library.impl(name, _checked(name, operator.default._schema, declared), "CPU")


def _checked(name: str, schema: torch.FunctionSchema, kernel: _Kernel) -> Callable[..., Any]:
    defaults = {argument.name: argument.default_value for argument in schema.arguments}

    @torch._disable_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        for other in arguments.keys() - kernel.simulated:
            if isinstance(arguments[other], torch.Tensor) or arguments[other] != defaults[other]:
                raise NotImplementedError(f"{name}: the argument {other} is not simulated")
        try:
            require(CHIP in kernel.chips, "the operator is not available on this chip")
            with torch.autocast("cpu", enabled=False):
                result = kernel.function(**{parameter: arguments[parameter] for parameter in kernel.simulated})
        except ContractError as error:
            error.args = (f"{name} on {CHIP}: {error}",)
            raise
        calls[name] += 1
        return tuple(map(_fresh, result)) if isinstance(result, tuple) else _fresh(result)

    return run


def _fresh(output: torch.Tensor | int) -> torch.Tensor | int:
    """A device kernel writes to a new contiguous buffer, whatever the strides of its inputs."""
    return output.clone(memory_format=torch.contiguous_format) if isinstance(output, torch.Tensor) else output
