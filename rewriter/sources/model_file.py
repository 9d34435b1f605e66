"""Loads a model and its inputs from a user's Python file."""

import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rewriter.errors import RewriteError
from rewriter.sources.subject import Subject


def load(path: Path) -> Subject:
    """The file offers `model` and `example_inputs`, each a value or a function of no arguments."""
    module = ModuleType("_rewriter_model_file")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # Dynamo and dataclasses look a class's module up by name
    sys.path.insert(0, str(path.resolve().parent))
    loader = SourceFileLoader(module.__name__, module.__file__)
    exec(loader.source_to_code(path.read_bytes(), module.__file__), vars(module))
    model, inputs = _offered(module, "model"), _offered(module, "example_inputs")
    rules = getattr(module, "rules", ())
    if isinstance(inputs, Mapping):
        return Subject(model, (), inputs, rules)
    if not isinstance(inputs, tuple | list):
        raise RewriteError(f"`example_inputs` must be a tuple or a dict, not a {type(inputs).__name__}")
    return Subject(model, tuple(inputs), {}, rules)


def _offered(module: ModuleType, name: str) -> Any:
    if not hasattr(module, name):
        raise RewriteError(f"it defines no `{name}`")
    value = getattr(module, name)
    is_model = isinstance(value, torch.nn.Module) or hasattr(value, "transformer")
    return value() if callable(value) and not is_model else value
