"""Whether a result is right: the tolerance, undoing a run, the check of a first call, bisection and `verify`."""
