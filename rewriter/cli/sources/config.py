"""Finds and reads a denoiser's config, and says what is wrong with a broken one."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rewriter.cli.sources.errors import without_logs
from rewriter.errors import RewriteError
from rewriter.frontend.components import is_denoiser

CONFIG = "config.json"
_USUAL = ("transformer", "unet", "transformer_2")
_LFS_POINTER = b"version https://git-lfs"
_IN_WORDS = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "a string", "list": "a list"}


def find_config(source: str, component: str | None) -> tuple[Path, str, list[str]]:
    """The config, its component's name (empty in a model's own folder), and the names of the other denoisers."""
    path = Path(source)
    if path.is_file() and not component:
        return path, "", []
    folder = path if path.exists() else _download_configs(source, component)
    names = [file.parent.name for file in sorted(folder.glob(f"*/{CONFIG}"))]
    for name in [component] if component else [*_USUAL, ""]:
        if (file := folder / name / CONFIG).is_file():
            return file, name, [other for other in names if other != name and is_denoiser(other)]
    usual = ", ".join(f"{name}/" for name in _USUAL)
    wanted = f"{component}/{CONFIG}" if component else f"{CONFIG}, either of its own or in {usual}"
    raise RewriteError(f"it has no {wanted}" + (f"; --module takes {', '.join(names)}" if names else ""))


def _download_configs(repository: str, component: str | None) -> Path:
    """A folder in the Hub's cache, into which only configs are fetched."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [CONFIG, *(f"{name}/{CONFIG}" for name in (component, *_USUAL) if name)]
    try:
        with disable_progress_bars(), without_logs():
            return Path(snapshot_download(repository, allow_patterns=patterns))
    except LocalEntryNotFoundError:
        cause = "the Hub cannot be reached"
    except HfHubHTTPError as error:
        cause = f"the Hub answers {error.response.status_code} (a gated model needs `hf auth login`)"
    raise RewriteError(f"this folder does not exist, and as a Hub id, {cause}")


def read_config(file: Path, label: str) -> dict[str, Any]:
    """`label` stands for the file in messages. diffusers' own reader refuses a byte order mark, and names no cause."""
    content = file.read_bytes()
    bare = content.removeprefix(b"\xef\xbb\xbf").strip()
    if not bare:
        raise RewriteError(f"{label} is empty; download it again")
    if bare.startswith(_LFS_POINTER):
        raise RewriteError(f"{label} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    try:
        config = json.loads(content)
    except ValueError as error:
        raise RewriteError(f"{label} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise RewriteError(f"{label} must hold a JSON object, not {type(config).__name__}")
    if "_class_name" not in config:
        raise RewriteError(f"{label} has no `_class_name`, so it is not the config of a diffusers model")
    if not isinstance(config["_class_name"], str):
        raise RewriteError(f"in {label}, `_class_name` must be a string, not {json.dumps(config['_class_name'])}")
    return config


def mistyped(config: Mapping[str, Any], model_class: type, *, strictly: bool) -> Iterator[str]:
    """A sentence for each value that does not fit its parameter.

    Published configs often stray from diffusers' annotations, with a null or a list for a number. Those are
    reported only if `strictly`, which is for a model that could not be built.
    """
    for key, parameter in inspect.signature(model_class).parameters.items():
        if key not in config or config[key] == parameter.default or not (kinds := _kinds_of(parameter)):
            continue
        value = config[key]
        is_stray_text = "str" not in kinds and any(isinstance(x, str) for x in _with_items(value))
        if is_stray_text or (strictly and not _fits(value, kinds)):
            wanted = " or ".join(words for kind, words in _IN_WORDS.items() if kind in kinds)
            wanted = "a list of numbers" if "list" in kinds and isinstance(value, list) else wanted
            yield f"`{key}` must be {wanted}, not {json.dumps(value)}"


def _kinds_of(parameter: inspect.Parameter) -> set[str]:
    """The names of the types that its annotation and default allow, or none if those say too little."""
    words = set(re.findall(r"\w+", str(parameter.annotation).lower()))
    words |= {type(x).__name__.lower() for x in _with_items(parameter.default)}
    if words & {"tuple", "sequence"}:
        words.add("list")
    if words & {"any", "dict", "literal"} or not words & (_IN_WORDS.keys() - {"list"}):
        return set()
    if isinstance(parameter.default, list | tuple) and "|" not in str(parameter.annotation):
        words -= {"int", "float", "bool"}  # those are its items
    return words & _IN_WORDS.keys() | ({"nonetype"} if words & {"none", "nonetype", "optional"} else set())


def _with_items(value: Any) -> list[Any]:
    return [value, *value] if isinstance(value, list | tuple) else [value]


def _fits(value: Any, kinds: set[str]) -> bool:
    return type(value).__name__.lower() in kinds or (isinstance(value, int) and bool(kinds & {"float", "bool"}))
