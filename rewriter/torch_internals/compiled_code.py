"""Tells whether torch.compile has compiled anything besides our regions. It does not import Dynamo, which is slow."""

import sys
from pathlib import Path
from types import CodeType
from weakref import ref

_OURS = Path(__file__).with_name("dynamo.py")  # a region's code is a copy of its `enter`


def _compiled() -> list[ref[CodeType]]:
    codes = getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None)
    return codes.seen if codes else []


def count_compiled() -> int:
    return len(_compiled())


def has_compiled_other_code(since: int) -> bool:
    return any((code := each()) and Path(code.co_filename) != _OURS for each in _compiled()[since:])
