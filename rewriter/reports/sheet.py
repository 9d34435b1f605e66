"""A calibration's page: the pictures side by side, and each setting's error against its speed."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rewriter.plan.calibration import Calibration, Point
from rewriter.reports import calibration
from rewriter.reports.page import render

_MOST_PICTURES = 4  # of a request; a video's are spread over its length
_WIDTH, _HEIGHT, _DECADES = 520, 260, 4


def as_sheet(
    name: str,
    found: Calibration,
    requests: Sequence[Mapping[str, Any]],
    pictures: Sequence[tuple[list[Any], list[Any]]],
) -> str:
    """`pictures` has each request's, as written and with the choice."""
    words = [{key: x for key, x in request.items() if isinstance(x, str | int | float)} for request in requests]
    pairs = [list(zip(*both, strict=False)) for both in pictures]
    shown = [[tuple(map(_address, pair)) for pair in each[:: -(-len(each) // _MOST_PICTURES) or 1]] for each in pairs]
    return render(
        "sheet.html.jinja",
        name=name,
        headline=calibration.headline(found),
        techniques=[calibration.TECHNIQUE_COLUMNS, *calibration.technique_rows(found)],
        requests=zip(calibration.request_rows(found), words, shown, strict=True),
        **_plot(found),
    )


def _address(picture: Any) -> str:
    from PIL import Image  # whatever makes pictures has it

    Image.fromarray(picture.squeeze(-1) if picture.shape[-1] == 1 else picture).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _plot(found: Calibration) -> dict[str, Any]:
    """The errors' scale is logarithmic, and those beyond it lie on its edges."""
    points = [*found.trials, Point("the choice", found.error, found.speed_up)]
    top, fastest = math.ceil(math.log10(found.max_error)) + 1, math.ceil(max(x.speed_up or 1 for x in points))

    def height(error: float) -> float:
        return round(_HEIGHT * min(max((top - math.log10(error or 1e-30)) / _DECADES, 0), 1), 1)

    return {
        "size": (_WIDTH, _HEIGHT),
        "points": [(round(_WIDTH * (x.speed_up or 1) / fastest, 1), height(x.error or 0), x) for x in points],
        "speeds": [(_WIDTH * x / fastest, x) for x in range(0, fastest + 1, -(-fastest // 10))],
        "errors": [(height(10.0**x), f"{10.0**x:g}") for x in range(top - _DECADES, top + 1)],
        "budget": height(found.max_error),
    }
