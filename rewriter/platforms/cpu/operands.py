"""What all the CPU's kernels require."""

from torch import Tensor

from rewriter._torch.tensors import is_ordinary
from rewriter.ir.nodes import dtype_name
from rewriter.ir.refusal import require
from rewriter.platforms.cpu import toolchain


def require_cpu_floats(*tensors: Tensor | None) -> None:
    given = [x for x in tensors if x is not None]
    require(all(map(is_ordinary, given)), "it takes no sparse tensors and no tensor subclasses")
    require(all(x.device.type in ("cpu", "meta") for x in given), "the tensors are not on the CPU")
    require(len({x.dtype for x in given}) == 1, "the tensors have different dtypes")
    require(given[0].dtype in toolchain.ELEMENTS, f"it takes no {dtype_name(given[0].dtype)}")
