"""Tells whether torch.compile has compiled anything besides our regions. It does not import Dynamo, which is slow."""

import sys
from types import CodeType
from weakref import ref

REGION = "region_"  # how the names of our own code objects begin


def _compiled() -> list[ref[CodeType]]:
    codes = getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None)
    return codes.seen if codes else []


def count_compiled() -> int:
    return len(_compiled())


def has_compiled_other_code(since: int) -> bool:
    return any((code := each()) and not code.co_name.startswith(REGION) for each in _compiled()[since:])
