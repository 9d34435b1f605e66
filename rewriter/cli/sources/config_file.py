"""Reads a diffusers config, and says what is wrong with one."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rewriter.cli.sources.errors import SourceError

_LFS_POINTER = b"version https://git-lfs"
_IN_WORDS = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "a string", "list": "a list"}
_LISTS = ("tuple", "sequence")


def read_config(file: Path, label: str) -> dict[str, Any]:
    """`label` stands for the file in messages."""
    content = file.read_bytes()
    bare = content.removeprefix(b"\xef\xbb\xbf").strip()
    if not bare:
        raise SourceError(f"{label} is empty; download it again")
    if bare.startswith(_LFS_POINTER):
        raise SourceError(f"{label} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    try:
        config = json.loads(content)
    except ValueError as error:
        raise SourceError(f"{label} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise SourceError(f"{label} must hold a JSON object, not {type(config).__name__}")
    if "_class_name" not in config:
        raise SourceError(f"{label} has no `_class_name`, so it is not the config of a diffusers model")
    if not isinstance(config["_class_name"], str):
        raise SourceError(f"in {label}, `_class_name` must be a string, not {json.dumps(config['_class_name'])}")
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
    """By the annotation and the default. It is empty if they say too little."""
    words = set(re.findall(r"\w+", str(parameter.annotation).lower()))
    words |= {type(x).__name__.lower() for x in _with_items(parameter.default)}
    words |= {"list"} if words.intersection(_LISTS) else set()
    if words & {"any", "dict", "literal"} or not words & (_IN_WORDS.keys() - {"list"}):
        return set()
    if isinstance(parameter.default, list | tuple) and "|" not in str(parameter.annotation):
        words -= {"int", "float", "bool"}  # those are its items
    return words & _IN_WORDS.keys() | ({"nonetype"} if words & {"none", "nonetype", "optional"} else set())


def _with_items(value: Any) -> list[Any]:
    return [value, *value] if isinstance(value, list | tuple) else [value]


def _fits(value: Any, kinds: set[str]) -> bool:
    return type(value).__name__.lower() in kinds or (isinstance(value, int) and bool(kinds & {"float", "bool"}))
