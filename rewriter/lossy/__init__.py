"""Linears in int8 or fp8. Like blocks share a graph, so each linear's precision is a switch that is read as it runs."""
