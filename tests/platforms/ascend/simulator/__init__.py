"""An Ascend machine on a CPU: the vendor's own wheels, on a stand-in for CANN.

Tensors are really on `npu`. torch_npu's allocator, autocast, argument checks, strides and decompositions run, and so
do mindiesd and MindieSDBackend. CANN's rounding, speed and argument checks do not, so the arithmetic in `operators`
enforces the documented limits itself.
"""

import os
from collections import Counter

from .chips import DEFAULT_CHIP, SOC_NAMES, SOC_VARIABLE, family

CHIP: str = family(os.environ.get(SOC_VARIABLE, SOC_NAMES[DEFAULT_CHIP]))
"""The simulated chip: "duo", "a2", "a3" or "a5". Fixed for the process, because the vendor's packages cache it."""

launches: Counter[str] = Counter()
"""Work that was handed to the device, by CANN's name for it: `aclnnAddmm`, `aclrtMemcpyAsync`, or `aclop:Conv2D`."""

waits: Counter[str] = Counter()
"""Times that the host waited for the device, by CANN's name for the wait."""

failing: set[str] = set()
"""Launches that fail, as an operator does that an older CANN lacks. A script may add names."""

failing_late: set[str] = set()
"""Launches that fail in the task queue, and so end it. `runtime.queue` tells how that goes on."""

calls: Counter[str] = Counter()
"""Completed calls of the fused operators of torch_npu and mindiesd, by bare name, on the device or on CPU tensors."""
