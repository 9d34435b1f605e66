"""Reads the choice of precision from a file of `rewriter.save` in format 1."""

import io
import pickle
from typing import Any


class _Anything:
    def __init__(self, *args: Any) -> None:
        pass


class _WithoutClasses(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Anything


def precision_in(code: bytes) -> Any:
    """It lies in the pickled code as plain data, among objects whose classes are gone."""
    return vars(_WithoutClasses(io.BytesIO(code)).load())["precision"]
