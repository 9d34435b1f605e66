"""Loads a file that offers `model` and `example_inputs`, each a value or a function of no arguments."""

import ast
import dis
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from rewriter._torch.modules import uncompiled
from rewriter.api import restore
from rewriter.cli.sources.loaded_model import LoadedModel
from rewriter.cli.sources.python_file import PythonFile
from rewriter.errors import RewriteError
from rewriter.frontend.components import chosen, is_a_model

NAMES = frozenset({"model", "example_inputs"})
_MAIN_TESTS = ("__name__ == '__main__'", "'__main__' == __name__")


def offers_model(path: Path) -> bool:
    """Whether importing the file would bind both names. Decided without running it."""
    tree = ast.parse(path.read_bytes(), path)
    for statement in tree.body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) in _MAIN_TESTS:
            statement.body = [ast.copy_location(ast.Pass(), statement)]
    steps = dis.get_instructions(compile(tree, path, "exec"))
    return NAMES.issubset(step.argval for step in steps if step.opname in ("STORE_NAME", "STORE_GLOBAL"))


def load(path: Path, name: str, component: str | None, args: Sequence[str]) -> LoadedModel:
    file = PythonFile(path)
    with file.environment(args):
        file.run()
        return offered_by(file, name, component)


def offered_by(file: PythonFile, name: str = "model", component: str | None = None) -> LoadedModel:
    offered = _value(file, name)
    is_pair = isinstance(offered, tuple) and len(offered) == 2
    model, inputs = offered if is_pair else (offered, _value(file, "example_inputs"))
    if not is_a_model(model):
        raise RewriteError(f"`{name}` must be a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}")
    if component and isinstance(model, nn.Module):
        raise RewriteError(f"--module picks a pipeline's component, and `{name}` is a single model")
    if not isinstance(inputs, tuple | list | Mapping):
        raise RewriteError(
            f"`example_inputs` must be a tuple of arguments, as in `(x,)`, or a dict, not {type(inputs).__name__}"
        )
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    rules, passes = (_value(file, key) if hasattr(file.module, key) else () for key in ("rules", "passes"))
    if isinstance(passes, int):  # the file's own count of something, such as forward passes
        passes = ()
    component, module = next(iter(chosen(model, component).items()))
    return LoadedModel(as_written(module), args, kwargs, rules, passes, files=file.files(), component=component)


def as_written(module: nn.Module) -> nn.Module:
    """Undoes the user's own `optimize` and `torch.compile`, which would hide the model's code."""
    return uncompiled(restore(module))


def _value(file: PythonFile, name: str) -> Any:
    if not hasattr(file.module, name):
        raise RewriteError(f"it defines no `{name}`")
    value = getattr(file.module, name)
    return value() if callable(value) and not is_a_model(value) else value
