import pytest
from rich.cells import cell_len

from rewriter.reports.table import as_text, grid, paragraph

TEXTS = ["[/red] [bold]x :smile:", "a word " * 30, "blocks.0." * 30, "模型" * 60]


def letters(text):
    return "".join(text.split())


@pytest.mark.parametrize("text", TEXTS)
def test_text_fits_80_columns_and_loses_nothing(text):
    tables = grid("Title", ["name", "sites", "reason"], [["x", "1", text]]), grid("Title", ["reason"], [[text]])
    for shown in (as_text([paragraph(text)]), *map(as_text, tables)):
        assert letters(text) in letters(shown)
        assert max(map(cell_len, shown.splitlines())) <= 80


def test_escape_codes_and_line_ends_are_shown():
    assert r"\x1b[5m\n" in as_text(grid("Title", ["name"], [["\x1b[5m\n"]]))


def test_a_column_that_does_not_fit_goes_below_its_row():
    module = "transformer_blocks.[0-59]." * 2 + "norm"
    rows = [["rms_norm", "240", "cpp_norm_rope", module], ["rope", "1", "plain", ""]]
    assert as_text(grid("Title", ["op", "sites", "kernel", "modules"], rows)).splitlines()[2:] == [
        "  op        sites  kernel",
        "  rms_norm    240  cpp_norm_rope",
        f"      in {module}",
        "  rope          1  plain",
    ]


def test_a_count_stays_with_its_noun():
    assert str(paragraph("x" * 72 + " 241 rms_norm, 2 rope")).splitlines()[1] == "  241 rms_norm, 2 rope"
