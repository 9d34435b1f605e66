"""RoPE's plain form, with its tables made in front of the compiled code.

Inductor then plans the norms, RoPE and the join of queries and keys as one kernel. With the tables made inside the
block it writes the normed tensors out in fp32 first: see benchmarks/cuda_schedule.py.
"""

from torch import Tensor

from rewriter import ops
from rewriter.ir.kernel import Kernel
from rewriter.ir.prologue import hoisted


def _run(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return ops.rope.plain(x, hoisted(cos), hoisted(sin), interleaved)


KERNELS = [Kernel("shared_tables", ops.rope, _run)]
