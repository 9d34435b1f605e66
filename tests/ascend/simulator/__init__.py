"""An Ascend machine on a CPU: the vendor's own wheels, with our arithmetic behind their operators.

Schemas, meta kernels, mindiesd's dispatch and MindieSDBackend are real. CANN's rounding, speed and argument
checks are not, so the kernels in `operators` enforce the documented limits themselves.
"""

import os
from collections import Counter

from .chips import CHIP_VARIABLE, DEFAULT_CHIP

CHIP: str = os.environ.get(CHIP_VARIABLE, DEFAULT_CHIP)
"""The simulated chip: "duo", "a2", "a3" or "a5". Fixed for the process, because mindiesd caches it."""

calls: Counter[str] = Counter()
"""Completed executions of each vendor operator, by bare name. Tracing and refused calls do not count."""
