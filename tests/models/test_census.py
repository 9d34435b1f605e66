"""Every transformer class that diffusers exports, optimized at two sizes."""

from functools import cache

import census
import pytest
import torch
from census_models import ENTRIES, exported_classes

import rewriter

row_of = cache(census.row_of)


def test_every_exported_class_has_an_entry():
    assert [name for name in exported_classes() if name not in ENTRIES] == []


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(16)

    def forward(self, x):
        x = self.norm(x)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Attending(), Attending()])

    def forward(self, x):
        return self.blocks[0](self.blocks[1](self.blocks[0](x)))


@pytest.mark.parametrize(
    ("disable", "expected"),
    [
        ([], []),
        (["rms_norm"], ["RMSNorm in blocks.0.norm", "RMSNorm in blocks.0.norm", "RMSNorm in blocks.1.norm"]),
        (["attention"], ["attention in blocks.0", "attention in blocks.0", "attention in blocks.1"]),
    ],
)
def test_a_call_without_a_site_is_unexplained(disable, expected):
    model, inputs = Twice(), {"x": torch.randn(2, 3, 5, 16)}
    eager = census.EagerCalls(model)
    eager.run(inputs)
    rewriter.optimize(model, backend="eager", check=False, disable=disable)(**inputs)
    assert census.unexplained(eager, rewriter.report(model)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", exported_classes())
def test_a_class_computes_the_same_and_each_norm_and_attention_is_accounted_for(name):
    row = row_of(name)
    assert not row.crash
    assert row.error < census.TOLERANCE
    assert row.unexplained == []


@pytest.mark.slow
def test_nine_in_ten_have_no_break_and_no_second_compile():
    names = exported_classes()
    others = [name for name in names if not row_of(name).is_smooth]
    assert len(others) <= 0.1 * len(names), others
