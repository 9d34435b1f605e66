"""Compiled regions outside the process that compiled them: what they depend on, and the files that hold them."""
