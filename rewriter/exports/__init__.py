"""Writes a model's rewritten graphs to a file, in the format that its ending names."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from rewriter.api import module_of, try_out
from rewriter.capture.session import Session
from rewriter.engine.manager import SNAPSHOTS
from rewriter.errors import unknown
from rewriter.exports.code import as_code
from rewriter.exports.document import describe
from rewriter.options import AUTO, Options

ENDINGS = (".html", ".svg", ".py", ".json", ".onnx")


def export(
    model: Any,
    path: str | PathLike[str],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    platform: str = AUTO,
    stage: str = "fused",
    **options: Any,
) -> list[str]:
    """Exports the graphs as they are after `stage`. Returns remarks for the user, such as which sizes are fixed.

    The model stays as it was. If the export fails, so does any file at `path`.
    """
    path = Path(path)
    check_destination(path, stage)
    settings = Options(platform, preview=True, keep_graphs=True, **options)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".rewriter-") as folder:
        draft, remarks = Path(folder, path.name), []
        if path.suffix.lower() == ".onnx":
            from rewriter.exports.onnx import write_onnx

            remarks = write_onnx(module_of(model), args, kwargs or {}, settings, stage, draft)
        else:
            text = _as_text(path.suffix.lower(), try_out(model, args, kwargs, settings), stage)
            draft.write_text(text, encoding="utf-8")
        for written in sorted(Path(folder).iterdir(), key=lambda file: file == draft):  # external weights first
            written.replace(path.with_name(written.name))
    return remarks


def check_destination(path: Path, stage: str) -> None:
    if path.suffix.lower() not in ENDINGS:
        raise unknown("file ending", path.suffix, ENDINGS)
    if stage not in SNAPSHOTS:
        raise unknown("stage", stage, SNAPSHOTS)
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder, or its folder does not exist")


def _as_text(ending: str, session: Session, stage: str) -> str:
    if ending == ".py":
        return as_code(session, stage)
    document = describe(session, stage)
    if ending == ".json":
        return json.dumps(document, indent=1) + "\n"
    from rewriter.exports.page import as_page, as_svg

    return as_page(document) if ending == ".html" else as_svg(document)
