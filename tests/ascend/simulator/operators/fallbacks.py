"""Counts the mindiesd operators that already run on a CPU, through their own PyTorch fall-backs."""

from typing import Any

from torch._library.custom_ops import OPDEFS

from .. import calls


def _count(name: str) -> None:
    operator = OPDEFS[f"mindiesd::{name}"]

    @operator.register_kernel("cpu")
    def run(*args: Any, **kwargs: Any) -> Any:
        result = operator._init_fn(*args, **kwargs)
        calls[name] += 1
        return result


for _name in (
    "gather_residual_gate",
    "gather_scale_shift",
    "muls_add",
    "residual_gate_add",
    "scale_shift",
    "swiglu",
):
    _count(_name)
