"""Compiled code by its graph: the key, what is kept under it, the cache and the saved file."""
