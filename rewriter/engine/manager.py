"""Names that the rules in a model saved in format 1 may hold. See `rewriter.plan.pickles`."""

from rewriter.engine.stages import Pass, Stage

__all__ = ["Pass", "Stage"]
