"""Writes an export, in the format that its file's ending names."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rewriter.errors import unknown
from rewriter.plan.graph import SNAPSHOTS
from rewriter.plan.model import ModelPlan
from rewriter.reports.code import as_code
from rewriter.reports.document import as_document

ENDINGS = (".html", ".svg", ".py", ".json", ".onnx")


def check_export(path: Path, stage: str) -> None:
    check_destination(path, ENDINGS)
    if stage not in SNAPSHOTS:
        raise unknown("stage", stage, SNAPSHOTS)


def check_destination(path: Path, endings: Sequence[str] = ()) -> None:
    if endings and path.suffix.lower() not in endings:
        raise unknown("file ending", path.suffix, endings)
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder, or its folder does not exist")


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """What is written to the draft, and beside it, takes its place only if nothing fails."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".rewriter-") as folder:
        yield (draft := Path(folder, path.name))
        for written in sorted(Path(folder).iterdir(), key=lambda file: file == draft):  # external weights first
            written.replace(path.with_name(written.name))


def finite(data: Any) -> Any:
    """Errors may be infinite, which JSON has no word for."""
    return json.loads(json.dumps(data), parse_constant=lambda _: None)


def as_text(ending: str, plan: ModelPlan, stage: str, measured: Mapping[str, Any] | None = None) -> str:
    """`measured` is what `verify` found, as its JSON."""
    if ending == ".py":
        return as_code(plan, stage)
    if ending == ".json":
        return json.dumps(finite(as_document(plan, stage, measured)), indent=1) + "\n"
    from rewriter.reports.page import as_page, as_svg

    return as_page(plan, stage, measured) if ending == ".html" else as_svg(plan, stage)
