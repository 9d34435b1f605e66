"""Gets a model and its inputs from whatever the user has."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter.cli.sources.errors import blaming
from rewriter.cli.sources.loaded_model import LoadedModel
from rewriter.cli.sources.request import Request
from rewriter.errors import RewriteError

if TYPE_CHECKING:
    import torch

__all__ = ["LoadedModel", "is_script", "load_model", "split_name"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDINGS = (".py", ".json", ".ipynb", ".pt", ".pth", ".safetensors", ".onnx")


def load_model(
    source: str | os.PathLike[str],
    *,
    module: str | None = None,
    size: str | None = None,
    script_args: Sequence[str] = (),
    dtype: "str | torch.dtype | None" = None,
    batch: int | None = None,
    frames: int | None = None,
    padded: bool = False,
) -> LoadedModel:
    """A model and one call of it. Raises RewriteError with the file, the line and the cause.

    Args:
        source: a model file, `file.py:name`, an inference script, or a diffusers folder or Hub id.
        module: a pipeline's component, or which of a script's models to take, by class, variable or attribute name.
        size: the picture size for a diffusers model, as in "1024x1024".
        script_args: the command line of a script or a model file.
        dtype: a diffusers model's dtype: "bf16" (the default), "fp16" or "fp32".
        batch: a diffusers model's batch size, 1 by default.
        frames: the length of a diffusers model's video, 81 by default.
        padded: whether a diffusers model gets the mask of a padded prompt.
    """
    text, name = split_name(os.fspath(source))
    path = Path(text).absolute()
    request = Request(size, dtype, batch, frames, padded)
    with blaming(text):
        is_remote = isinstance(source, str) and _is_hub_id(text)
        if not (is_remote or path.exists()):
            raise RewriteError("this file or folder does not exist")
        # The loaders are imported late, so that a mistyped path does not wait for torch.
        if is_remote or path.is_dir() or path.name == "config.json":
            _refuse("a diffusers model", {"a :name": name, "script arguments": script_args})
            request.check()
            from rewriter.cli.sources import pretrained

            return pretrained.load(text, module, request)
        if path.suffix.lower() not in (".py", ""):
            raise RewriteError("it is not a Python file; give a model file, a script or a diffusers folder")
        from rewriter.cli.sources import model_file, script

        if name or model_file.offers_model(path):
            _refuse("a model file", request.flags())
            return model_file.load(path, name or "model", module, script_args)
        _refuse("a script", request.flags())
        return script.load(path, module, script_args)


def is_script(source: str) -> bool:
    """Whether `load_model` would take it for one."""
    text, name = split_name(source)
    if name or not Path(text).is_file() or Path(text).suffix.lower() not in (".py", ""):
        return False
    from rewriter.cli.sources import model_file

    return not model_file.offers_model(Path(text).absolute())


def split_name(source: str) -> tuple[str, str | None]:
    """`file.py:name` in its two parts. A colon may also belong to the path."""
    path, _, name = source.rpartition(":")
    return (path, name) if path and name.isidentifier() and not Path(source).exists() else (source, None)


def _is_hub_id(text: str) -> bool:
    """`owner/name`, unless it is more likely to be a mistyped path."""
    return bool(_HUB_ID.fullmatch(text)) and not text.endswith(_FILE_ENDINGS) and not Path(text).parent.exists()


def _refuse(kind: str, options: Mapping[str, object]) -> None:
    if given := [name for name, value in options.items() if value]:
        raise RewriteError(f"it is {kind}, which does not take {' or '.join(given)}")
