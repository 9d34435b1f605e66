"""The built-in passes, rules and fusions, installed as `rewriter.passes`. The pass manager puts them in order."""

from .fusions import FUSIONS
from .normalize import PASSES
from .rules import RULES

__all__ = ["FUSIONS", "PASSES", "RULES"]
