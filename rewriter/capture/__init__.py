"""Finds a model's regions, and runs each through Dynamo and the engine."""
