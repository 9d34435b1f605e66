"""Patterns and conditions that rules share."""
