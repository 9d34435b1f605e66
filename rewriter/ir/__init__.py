"""Matches, rewrites and lowers FX graphs. Knows no model, no rule and no platform."""
