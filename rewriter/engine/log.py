"""A name that models saved in format 1 hold. See `rewriter.plan.pickles`."""


class RegionLog:
    """It was always saved empty, and is dropped on loading."""
