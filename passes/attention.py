"""SDPA, with the layout changes around it and the copies that share key heads among query heads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.extend import (
    Anything,
    Exact,
    Found,
    Match,
    Pattern,
    Rule,
    arguments,
    aten,
    call,
    is_reshape,
    require,
    same_shape,
    same_size,
    source_of,
    value,
)


@dataclass
class Swapped(Pattern):
    """`pattern` with the head and token axes exchanged."""

    pattern: Pattern

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if getattr(term, "target", None) in (aten.transpose.int, aten.permute.default) and value(term).dim() == 4:
            axes = term.args[1] if term.target == aten.permute.default else sorted(a % 4 for a in term.args[1:])
            if [axis % 4 for axis in axes] in ([1, 2], [0, 2, 1, 3]):
                yield from self.pattern.match(term.args[0], found.cover([term]))


@dataclass
class Shared(Pattern):
    """`pattern` with each head, on `axis`, repeated for a group of neighbouring query heads; or as it is."""

    pattern: Pattern
    axis: int

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if steps := self._repeat(term):
            yield from self.pattern.match(steps[-1].args[0], found.cover(steps))
        yield from self.pattern.match(term, found)

    def _repeat(self, term: Node) -> list[Node]:
        if value(term).dim() != 4:
            return []
        if term.target == aten.repeat_interleave.self_int:
            return [term] if arguments(term)["dim"] in (self.axis, self.axis - 4) else []
        if not is_reshape(term) or (wide := source_of(term)).target != aten.expand.default:
            return []
        if not is_reshape(narrow := source_of(wide)) or value(wide).dim() != 5:
            return []
        shape, after = list(value(source_of(narrow)).shape), self.axis + 1
        copies = value(wide).size(after)
        expected = [
            (narrow, [*shape[:after], 1, *shape[after:]]),
            (wide, [*shape[:after], copies, *shape[after:]]),
            (term, [size * copies if axis == self.axis else size for axis, size in enumerate(shape)]),
        ]
        return [term, wide, narrow] if all(same_shape(value(n).shape, s) for n, s in expected) else []


def _sdpa(query: Pattern, key: Pattern, value: Pattern) -> Pattern:
    options = map(Anything, ("mask", "dropout", "causal", "scale", "enable_gqa"))
    return call(aten.scaled_dot_product_attention.default, query, key.named("all_keys"), value, *options)


def _tokens_first(x: Pattern) -> Pattern:
    return Shared(Swapped(Shared(x, axis=2)), axis=1)


query, key, val = Exact("query"), Exact("key"), Exact("value")


class Attention(Rule):
    op = ops.attention
    pattern = Swapped(_sdpa(Swapped(query), _tokens_first(key), _tokens_first(val))).named("tokens_first") | _sdpa(
        query, Shared(key, axis=1), Shared(val, axis=1)
    )

    def check(self, m: Match) -> None:
        require(m.dropout == 0, f"it has a dropout of {m.dropout}, which is random")
        axis = -3 if m.tokens_first is None else -2
        if min(m.query.dim(), m.key.dim(), m.value.dim()) > 2:
            heads, key_heads, value_heads = (x.size(axis) for x in (m.query, m.key, m.value))
            require(same_size(key_heads, value_heads), "keys and values have different numbers of heads")
            require(m.all_keys.size(-3) <= heads, "one query head is broadcast over several key heads")

    def result(self, m: Match) -> Tensor:
        scale = None if m.scale is None else float(m.scale)
        return ops.attention(m.query, m.key, m.value, m.mask, scale, m.causal, m.tokens_first is None)
