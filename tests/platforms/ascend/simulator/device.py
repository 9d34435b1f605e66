"""Gives the device its arithmetic.

The stand-in for CANN computes nothing. So each of the vendor's kernels is wrapped: the wrapper works the values out on
the CPU, calls the vendor's kernel for its checks, its results' layout and its launches, and copies the values in.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .joins import JOINS, count_inner_launches
from .runtime import queue, thread

_DEVICE = "PrivateUse1"
_LIBRARIES: list[torch.library.Library] = []  # registrations last only as long as their library object

# These allocate, or move bytes with a plain copy, or do their work through other operators that are wrapped.
_NEED_NO_ARITHMETIC = {
    "_copy_from",
    "_copy_from_and_resize",
    "_has_compatible_shallow_copy_type",
    "_lazy_clone",
    "_local_scalar_dense",
    "_pin_memory",
    "_to_copy",
    "empty",
    "empty_like",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "new_empty_strided",
    "scaled_dot_product_attention",
}

# These launch from their autograd kernels, without passing through the device's.
_LAUNCH_FROM_AUTOGRAD = {"fill_diagonal_", "one_hot"}

# The vendor's own operators that ATen's kernels call.
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "npu_dtype_cast": lambda x, dtype, *_: x.to(dtype),
    "_npu_dtype_cast": lambda x, dtype, *_: x.to(dtype),
    "npu_format_cast": lambda x, *_, **__: x.clone(),
    "_npu_format_cast": lambda x, *_, **__: x.clone(),
}

_MATMULS = {"addmm", "bmm", "linear", "matmul", "mm"}


def _summed_in_fp32(operator: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """As the device sums. Most CPUs are also far faster so."""
    dtypes = {x.dtype for x in args if isinstance(x, Tensor)}
    if dtypes not in ({torch.float16}, {torch.bfloat16}) or kwargs.get("out") is not None:
        return operator(*args, **kwargs)
    return operator(*tree_map_only(Tensor, Tensor.float, args), **kwargs).to(dtypes.pop())


def give_arithmetic(namespace: str) -> None:
    """Wrap each of the namespace's device kernels that has a counterpart on the CPU."""
    _LIBRARIES.append(library := torch.library.Library(namespace, "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator in _device_operators(namespace):
            name = operator._schema.name.partition("::")[2]
            on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CPU")
            is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
            if (on_cpu or name in _ARITHMETIC) and not is_view and name not in _NEED_NO_ARITHMETIC:
                arithmetic = partial(_summed_in_fp32, operator) if name in _MATMULS else _ARITHMETIC.get(name, operator)
                for key in [_DEVICE, *[f"Autograd{_DEVICE}"] * (name in _LAUNCH_FROM_AUTOGRAD)]:
                    kernel = _Kernel(operator, key, arithmetic)
                    library.impl(operator, kernel.run, key, with_keyset=True, allow_override=True)


def _device_operators(namespace: str) -> Iterator[OpOverload]:
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key(_DEVICE):
        owner, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, owner), name, None) if owner == namespace else None
        if (overload or "default") in getattr(packet, "overloads", list)():
            yield getattr(packet, overload or "default")


class _Kernel:
    def __init__(self, operator: OpOverload, key: str, arithmetic: Callable[..., Any]) -> None:
        self._operator = operator
        self._arithmetic = arithmetic
        self._vendors = torch.library.get_kernel(operator, key)

    @torch._disable_dynamo
    def run(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_inner = thread.has_arithmetic
        # The outer kernel's results are filled in afterwards, but it may work out sizes from masks and counts.
        if is_inner and torch.Tag.dynamic_output_shape not in self._operator.tags and not _are_integers(args):
            return self._launch(keys, args, kwargs)
        thread.has_arithmetic = True
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
                return self._run_with_values(keys, args, kwargs)
        finally:
            thread.has_arithmetic = is_inner

    def _run_with_values(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names, written = _arguments(self._operator)
        given = dict(zip(names, args, strict=False)) | kwargs
        on_host = tree_map(_on_host, given)
        for name in written:  # the vendor's kernel may overwrite them with nonsense
            on_host[name] = tree_map_only(Tensor, torch.clone, on_host.get(name))
        is_random = torch.Tag.nondeterministic_seeded in self._operator.tags
        with _drawing_like(given.get("generator")) if is_random else nullcontext():
            positional = [on_host[name] for name in names[: len(args)]]
            values = self._arithmetic(*positional, **{name: on_host[name] for name in kwargs})

        results = self._launch(keys, _with_positions(args) if "index_put" in self._operator.name() else args, kwargs)
        if self._operator._schema.name in JOINS:
            count_inner_launches(args[0])
        if queue.has_ended:  # the results stay unwritten
            return results
        for name in written:
            for target, value in zip(tree_leaves(given.get(name)), tree_leaves(on_host[name]), strict=True):
                self._fill(target, value, is_needed=True)
        if not any(isinstance(result, Tensor) for result in tree_leaves(results)):
            return values
        for index, (result, value) in enumerate(zip(tree_leaves(results), tree_leaves(values), strict=True)):
            self._fill(result, value, is_needed=index == 0)
        return results

    def _launch(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Python is handed a number where C++ had wrapped one as a tensor.
        like = next((x for x in args if isinstance(x, Tensor)), torch.empty((), device="cpu"))
        tensors = [
            torch.tensor(x, dtype=torch.result_type(like, x), device="cpu")
            if isinstance(x, int | float | complex) and isinstance(declared.type, torch.TensorType)
            else x
            for x, declared in zip(args, self._operator._schema.arguments, strict=False)
        ]
        results = self._vendors.call_boxed(keys, *tensors, **kwargs)
        failure, thread.failure = thread.failure, None
        if failure:
            raise RuntimeError(failure)
        return results

    def _fill(self, result: Any, value: Any, *, is_needed: bool) -> None:
        """Results that only training reads, such as dropout's mask, may have a form of the vendor's own."""
        if not isinstance(result, Tensor) or not isinstance(value, Tensor):
            return
        if torch.Tag.dynamic_output_shape in self._operator.tags and result.shape != value.shape:
            result.resize_(value.shape)
        if result.numel() == value.numel():
            _on_host(result).copy_(value.reshape(result.shape))
        elif is_needed:
            raise NotImplementedError(f"{self._operator} gives {list(result.shape)}, and {list(value.shape)} on a CPU")


def _with_positions(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The vendor checks the values against a mask's count, which it would ask the stand-in for directly."""
    x, indices, values, *rest = args
    if values.numel() == 1:
        return args
    parts = [i.nonzero().unbind(1) if i is not None and i.dtype == torch.bool else [i] for i in indices]
    return x, [i for part in parts for i in part], values, *rest


def _are_integers(args: tuple[Any, ...]) -> bool:
    return not any(x.is_floating_point() or x.is_complex() for x in tree_leaves(args) if isinstance(x, Tensor))


@cache
def _arguments(operator: OpOverload) -> tuple[list[str], list[str]]:
    """The names of all of them, and of those that are written to."""
    declared = operator._schema.arguments
    return [a.name for a in declared], [a.name for a in declared if a.alias_info and a.alias_info.is_write]


def _on_host(x: Any) -> Any:
    """A device tensor as a CPU tensor over the same memory."""
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if isinstance(x, torch.Generator):
        return None
    if not isinstance(x, Tensor) or x.device.type != "npu":
        return x
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype, device="cpu")
    memory = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cpu"), memory.nbytes())
    alias = torch.empty(0, dtype=x.dtype, device="cpu").set_(memory, x.storage_offset(), x.shape, x.stride())
    alias = alias.conj() if x.is_conj() else alias
    return torch._neg_view(alias) if x.is_neg() else alias


@contextmanager
def _drawing_like(generator: torch.Generator | None) -> Iterator[None]:
    """Random numbers follow from the state of the device's generator, and leave the CPU's as it was."""
    generator = generator or torch.npu.default_generators[torch.npu.current_device()]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash(tuple(generator.get_state().tolist())) % 2**63)
        yield
