"""PyTorch's own thresholds on sizes, which choose between kernels. A guard on one would cost a compile for nothing."""

import sys
from traceback import walk_stack
from types import FrameType
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from rewriter._torch.tensors import size_hint

_ONEDNN_FROM = 20480  # numbers in a convolution's input
_CASCADE_FROM = 4096  # terms of a sum


def ignore_thresholds(mode: FakeTensorMode) -> None:
    """For this one trace, and its compile."""
    shapes: Any = mode.shape_env
    if shapes is None or "evaluate_expr" in vars(shapes):
        return
    evaluate = shapes.evaluate_expr

    def evaluating(condition: Any, *args: Any, **kwargs: Any) -> Any:
        sides = condition.args if getattr(condition, "rel_op", "") in ("<", "<=", ">", ">=") else ()
        if _CASCADE_FROM in sides and _caller("need_use_acc_helper", "torch._inductor.codegen.cpp"):
            return True  # a cascade is right for any length
        if _ONEDNN_FROM in sides and (frame := _caller("conv", "torch._subclasses.fake_impls")):
            operands = [frame.f_locals.get(name) for name in ("input_", "weight")]
            if args and args[0] is not None and all(map(_gives_one_layout, operands)):
                return args[0]  # what it is on this call
        return evaluate(condition, *args, **kwargs)

    shapes.evaluate_expr = evaluating


def _caller(function: str, module: str) -> FrameType | None:
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return next((x for x in frames if (x.f_code.co_name, x.f_globals.get("__name__")) == (function, module)), None)


def _gives_one_layout(x: Any) -> bool:
    """The kernels' results differ only for a volume with its channels last, which oneDNN alone keeps so."""
    if not isinstance(x, Tensor):
        return False
    return x.dim() < 5 or size_hint(x.stride(-1)) < size_hint(x.stride(1)) * size_hint(x.size(1))
