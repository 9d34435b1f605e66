"""Whether an accelerator still computes after an error.

An operator that fails in torch_npu's task queue ends that queue. The next launch or wait raises once, and every later
launch is dropped in silence. So whoever catches an error and means to go on asks here first.
"""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from rewriter._torch import pytree
from rewriter._torch.tensors import is_fake
from rewriter.errors import RewriteError

_tokens = count(54321, 2)  # none comes twice, so no memory that an earlier probe has left can pass for the answer


class DeviceLost(RewriteError):
    """Its cause is the first error."""


def require_live_devices(values: Any, caught: BaseException | None = None) -> None:
    """Raises DeviceLost unless each accelerator that holds one of the values can still add two numbers."""
    if isinstance(caught, DeviceLost):
        raise caught
    devices = {x.device for x in pytree.tree_leaves(values) if isinstance(x, Tensor) and not is_fake(x)}
    for device in (device for device in devices if device.type not in ("cpu", "meta")):
        token, first = next(_tokens) % 2**23, caught
        try:
            if (torch.full([8], token, dtype=torch.float32, device=device) + 1).tolist() == [token + 1] * 8:
                continue
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            first = caught or error
        cause = f"{type(first).__name__}: {first}" if first else "an earlier error"
        raise DeviceLost(f"{device} no longer computes, so the process has to be restarted, after {cause}") from first
