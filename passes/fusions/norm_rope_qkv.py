"""QK-norm, RoPE and the joins of an attention's queries, keys and values, all three together."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from torch.fx import Node

from rewriter import ops
from rewriter.extend import (
    Found,
    Fusion,
    Match,
    Memory,
    Op,
    Pattern,
    arguments,
    aten,
    is_reshape,
    require,
    same_value,
    source_of,
)
from rewriter.ops.collectives import is_collective
from rewriter.ops.fused import norm_rope_qkv

from .norm_rope import NormRope

_NORM_ROPE = NormRope()
_OPERANDS = ("query", "key", "value")
_SHARED = ("cos", "sin", "eps", "interleaved")
_TABLE_DEPTH = 16  # each rotation has its own copy of the steps that make its tables


class _AttentionOperands(Pattern):
    """Matches at the last of the three to be made. What `NormRope` binds is kept under "query." and "key."."""

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        attention = next(iter(term.users))
        if is_collective(attention):  # which take the operands to the other ranks, once they are made
            attention = next(filter(Op.of, attention.users), attention)
        given: Any = attention.args[:3] if Op.of(attention) is ops.attention else ()
        operands = [source_of(x) if is_collective(x) else x for x in given]
        if len(set(operands)) < 3 or term is not max(operands) or any(len(x.users) > 1 for x in operands):
            return
        query, key, val = operands
        for queries, keys in product(*(list(_NORM_ROPE.pattern.match(x, Found())) for x in (query, key))):
            if (values := _streams_of(val)) and _are_rotated_alike(queries, keys):
                bound = dict(zip(_OPERANDS, operands, strict=True)) | values
                bound["heads_first"] = arguments(attention)["heads_first"]
                for prefix, part in (("query", queries), ("key", keys)):
                    bound |= {f"{prefix}.{name}": operand for name, operand in part.bound.items()}
                yield Found(bound, queries.covered | keys.covered | {val})


def _streams_of(val: Node) -> dict[str, Any]:
    """The variables for the values' streams. A lone stream is a view of its projection, and becomes a copy."""
    if val.target == aten.cat.default:
        return {"values": val.args[0], "value_axis": arguments(val)["dim"] % 4 - 4}
    if is_reshape(val) and not Memory(val.graph).writes_to([val]):
        return {"projection": source_of(val)}
    return {}


def _are_rotated_alike(queries: Found, keys: Found) -> bool:
    shared = [name for name in queries.bound if name.startswith(_SHARED)]
    same = (same_value(queries.bound[name], keys.bound[name], _TABLE_DEPTH) for name in shared)
    return queries.bound.keys() == keys.bound.keys() and all(same)


def _part(m: Match, prefix: str) -> Match:
    bound = {name.removeprefix(f"{prefix}."): getattr(m, name) for name in m if name.startswith(f"{prefix}.")}
    return Match({**bound, "out": getattr(m, prefix)})


class NormRopeQKV(Fusion):
    op = norm_rope_qkv
    pattern = _AttentionOperands()
    also_replaces = _OPERANDS

    def resembles(self, m: Match) -> bool:
        are_heads = all(getattr(m, name).dim() == 4 for name in _OPERANDS)
        return are_heads and all(_NORM_ROPE.resembles(_part(m, name)) for name in _OPERANDS[:2])

    def check(self, m: Match) -> None:
        for name in _OPERANDS[:2]:
            _NORM_ROPE.check(_part(m, name))

    def arguments(self, m: Match) -> tuple[Any, ...]:
        queries, query_weights, cosines, sines, eps, axes, interleaved, axis = _NORM_ROPE.arguments(_part(m, "query"))
        keys, key_weights, *_, key_axes, _, key_axis = _NORM_ROPE.arguments(_part(m, "key"))
        values = m.values or [m.projection.reshape(m.value.shape)]
        tokens = -2 if m.heads_first else -3
        require(axes == key_axes == 1, "the norm is across the heads, not within each")
        require(len(queries) == len(keys) == len(values), "queries, keys and values have different numbers of streams")
        require(len(queries) == 1 or axis == key_axis == m.value_axis == tokens, "the streams are not joined by token")
        return queries, keys, values, query_weights, key_weights, cosines, sines, eps, interleaved, tokens
