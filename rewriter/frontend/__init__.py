"""Finds a model's regions, captures their graphs with Dynamo, and gives those to the pipeline."""
