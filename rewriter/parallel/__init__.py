"""Splits a block's tokens among ranks: the pass that does it, and what keeps the ranks together as they run."""
