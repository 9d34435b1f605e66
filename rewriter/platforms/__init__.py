"""Each platform says which devices are its own, what it can do, and which kernels and backend it has."""
