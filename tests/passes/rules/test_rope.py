import pytest
import torch
from helpers import Spy, assert_matches, assert_refuses


def operands(dtype=torch.float32, table=(8, 1, 4)):
    return torch.randn(2, 8, 8, 8).to(dtype), torch.rand(table) * 6


def as_complex(x):
    return torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))


def complex_product(x, table):
    return torch.view_as_real(as_complex(x) * table).flatten(3).type_as(x)


def turned(turn):
    """The tables are random in every channel, so that no wrong pairing can pass."""

    def rope(x, angle):
        full = torch.cat([angle, angle * 2], -1)
        return (x.float() * full.cos() + turn(x).float() * full.sin()).to(x.dtype)

    return rope


def by_products(split, join):
    def rope(x, angle):
        a, b = split(x)
        cos, sin = angle.cos(), angle.sin()
        return join([a * cos - b * sin, a * sin + b * cos]).type_as(x)

    return rope


def halves(x):
    return x.chunk(2, -1)


def neighbours(x):
    return x[..., ::2], x[..., 1::2]


def side_by_side(parts):
    return torch.cat(parts, -1)


def interleave(parts):
    return torch.stack(parts, -1).flatten(-2)


def quarter(split, join):
    def turn(x):
        a, b = split(x)
        return join([-b, a])

    return turn


def written_into(first, second):
    def join(parts):
        out = parts[0].new_empty(*parts[0].shape[:-1], 2 * parts[0].shape[-1])
        out[..., first], out[..., second] = parts
        return out

    return join


def by_matrices(combine):
    def rope(x, angle):
        matrices = torch.stack([angle.cos(), -angle.sin(), (angle * 2).sin(), angle.cos() / 2], -1).unflatten(
            -1, (2, 2)
        )
        return combine(matrices, x.float().reshape(*x.shape[:-1], -1, 1, 2)).reshape(x.shape).type_as(x)

    return rope


EVEN, ODD, LOW, HIGH = slice(0, None, 2), slice(1, None, 2), slice(4), slice(4, None)
SPELLINGS = {
    "writes to neighbours": by_products(neighbours, written_into(EVEN, ODD)),
    "writes to halves": by_products(halves, written_into(LOW, HIGH)),
    "turned by writes": turned(quarter(neighbours, written_into(EVEN, ODD))),
    "matrix columns": by_matrices(lambda m, x: m[..., 0] * x[..., 0] + m[..., 1] * x[..., 1]),
    "matrix sum": by_matrices(lambda m, x: (m * x).sum(-1)),
    "complex of parts": lambda x, angle: (
        torch.view_as_real(torch.complex(*neighbours(x.float())) * torch.exp(1j * angle)).flatten(-2).type_as(x)
    ),
    "complex": lambda x, angle: complex_product(x, torch.polar(torch.ones_like(angle), angle)),
    "chunk": turned(quarter(halves, side_by_side)),
    "split": turned(quarter(lambda x: x.split(4, dim=3), side_by_side)),
    "slices": turned(lambda x: torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)),
    "unbind halves": turned(quarter(lambda x: x.unflatten(-1, (2, -1)).unbind(-2), side_by_side)),
    "unbind neighbours": turned(quarter(lambda x: x.reshape(*x.shape[:-1], -1, 2).unbind(-1), interleave)),
    "strided": turned(quarter(neighbours, interleave)),
    "products of halves": by_products(halves, side_by_side),
    "products of neighbours": by_products(neighbours, interleave),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spellings(name, dtype):
    assert_matches("rope", SPELLINGS[name], *operands(dtype))


@pytest.mark.parametrize("name", ["complex", "chunk", "products of neighbours"])
@pytest.mark.parametrize("table", [(2, 8, 1, 4), (8, 4)])
def test_tables_per_sample_and_heads_first(name, table):
    assert_matches("rope", SPELLINGS[name], *operands(table=table))


@pytest.mark.parametrize("name", ["complex", "chunk", "products of halves"])
def test_part_of_the_head(name):
    def partial(x, angle):
        return torch.cat([SPELLINGS[name](x[..., :4], angle), x[..., 4:]], -1)

    assert_matches("rope", partial, *operands(table=(8, 1, 2)))


def test_the_rest_of_the_head_in_the_same_cat():
    def partial(x, angle):
        return by_products(lambda x: (x[..., :2], x[..., 2:4]), lambda parts: side_by_side([*parts, x[..., 4:]]))(
            x, angle
        )

    assert_matches("rope", partial, *operands(table=(8, 1, 2)))


@pytest.mark.parametrize("places", [(slice(2), slice(2, 4)), (slice(0, 4, 2), slice(1, 4, 2))])
def test_part_of_the_head_written_into_a_clone(places):
    def partial(x, angle):
        out, (a, b) = x.clone(), (x[..., place] for place in places)
        out[..., places[0]] = a * angle.cos() - b * angle.sin()
        out[..., places[1]] = b * (2 * angle).cos() + a * (2 * angle).sin()
        return out

    assert_matches("rope", partial, *operands(table=(8, 1, 2)))


def test_real_and_imaginary_parts_stacked():
    def rope(x, angle):
        turned = as_complex(x) * torch.polar(angle, angle)
        return interleave([turned.real, turned.imag])

    assert_matches("rope", rope, *operands())


TABLES = {
    "input": lambda table: table,
    "views": lambda table: table[:, 0][None, :8].unsqueeze(-2),
    "joined": lambda table: torch.cat([table[:3], table[3:]]),
    "gathered": lambda table: table[torch.arange(8).flip(0)],
}


@pytest.mark.parametrize("name", TABLES)
def test_the_backend_sees_no_complex_tensor(name):
    x, angle = operands()
    spy = Spy()
    table = torch.polar(1 + angle, angle)
    assert_matches("rope", lambda x, table: complex_product(x, TABLES[name](table)), x, table, backend=spy)
    assert spy.dtypes and not any(dtype.is_complex for dtype in spy.dtypes)


def test_a_conjugated_table_turns_the_other_way():
    x, angle = operands()
    assert_matches("rope", lambda x, table: complex_product(x, table.conj()), x, torch.polar(1 + angle, angle))


LOOK_ALIKES = {
    "both signs": ("does not turn", turned(lambda x: side_by_side([-x[..., 4:], -x[..., :4]]))),
    "no sign": ("does not turn", turned(lambda x: x.roll(4, -1))),
    "uneven": ("does not turn", turned(lambda x: side_by_side([-x[..., 2:], x[..., :2]]))),
    "halves joined as neighbours": ("does not turn", turned(quarter(halves, interleave))),
    "over heads": (None, turned(quarter(lambda x: x.chunk(2, 2), lambda parts: torch.cat(parts, 2)))),
    "transposed": (None, turned(lambda x: quarter(halves, side_by_side)(x.transpose(1, 2)))),
    "another tensor": (None, turned(lambda x: quarter(halves, side_by_side)(x.sin()))),
    "written elsewhere": ("not put back", by_products(halves, written_into(EVEN, ODD))),
    "matrix transposed": (None, by_matrices(lambda m, x: (m * x).sum(-2))),
    "repacked": ("not put back", by_products(neighbours, side_by_side)),
    "reversed": ("neither halves nor neighbours", by_products(halves, lambda parts: side_by_side(parts[::-1]))),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    assert_refuses("rope", *LOOK_ALIKES[name], *operands())


def test_a_table_that_enlarges_the_input():
    x, angle = operands(table=(2, 8, 1, 4))
    assert_refuses("rope", "larger shape", SPELLINGS["complex"], x[:1], angle)


def test_neighbours_repacked_beside_the_rest_of_the_head():
    def repacked(x, angle):
        rope = by_products(lambda x: neighbours(x[..., :4]), lambda parts: side_by_side([*parts, x[..., 4:]]))
        return rope(x, angle)

    assert_refuses("rope", None, repacked, *operands(table=(8, 1, 2)))


def backwards_in_pairs(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., :4], sin[..., :4]
    return torch.cat([a * cos + b * sin, b * cos - a * sin], -1)


BACKWARDS = {
    "turned the other way": lambda x, cos, sin: x * cos + torch.cat([x[..., 4:], -x[..., :4]], -1) * sin,
    "a difference": lambda x, cos, sin: x * cos - torch.cat([-x[..., 4:], x[..., :4]], -1) * sin,
    "both, so forwards": lambda x, cos, sin: x * cos - torch.cat([x[..., 4:], -x[..., :4]], -1) * sin,
    "pairs": backwards_in_pairs,
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_the_opposite_direction(name):
    assert_matches("rope", BACKWARDS[name], torch.randn(2, 3, 5, 8), torch.randn(5, 8), torch.randn(5, 8))


def test_pairs_with_no_minus_turn_neither_way():
    def mixed(x, cos, sin):
        a, b = halves(x)
        return torch.cat([a * cos + b * sin, b * cos + a * sin], -1)

    assert_refuses("rope", None, mixed, torch.randn(2, 3, 5, 8), torch.randn(5, 4), torch.randn(5, 4))
