"""The unrolled loop `S = g[t][:, None] * S + outer(k[t], v[t]); o[t] = scale * q[t] @ S`, and its final state."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, promote_types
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
    is_tensor,
    require,
    reshaped,
    same_shape,
    value,
)

from ..patterns.contractions import scaled
from ..patterns.loop_steps import Einsum, Shaped, Token

k, v, g = map(Token, ("key", "value", "decay"))
q = scaled(reshaped(Token("query")), "on_query")
state = Exact("state")
outer = (
    Shaped(k, "K1") * (Shaped(v, "1V") | Shaped(v, "V").named("bare_value"))
    | call(aten.matmul.default, Shaped(k, "K1"), Shaped(v, "1V"))
    | call(aten.outer.default, Shaped(k, "K"), Shaped(v, "V"))
    | Einsum("...k,...v->...kv", [Shaped(k, "K"), Shaped(v, "V")])
)
update = Shaped(g | call(aten.exp.default, reshaped(g).named("exponent")), "K1") * Exact("previous") + outer
read_out = (
    call(aten.matmul.default, Shaped(q, "1K") | Shaped(q, "K").named("bare_query"), state)
    | call(aten.bmm.default, Shaped(q, "1K"), state)
    | call(aten.sum.dim_IntList, Shaped(q, "K1") * state, Anything("summed"), Anything("keepdim"))
    | Einsum("...k,...kv->...v", [Shaped(q, "K"), state])
)
output = reshaped(scaled(reshaped(read_out), "on_output"))
_PER_STEP = ("shape", "t", "state", "previous", "bare_query", "bare_value", "exponent")


class Loop(Pattern):
    """Matches the steps from the last to the first. All of them must bind the same tensors and scales."""

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if term.target not in (aten.stack.default, aten.cat.default) or len(outputs := term.args[0]) < 2:
            return
        for shape in _state_shapes(outputs[-1]):
            steps = self._steps(outputs, shape)
            if steps:
                bound = {**steps[-1].bound, "final": steps[0].bound["state"], "outputs": outputs}
                covered = frozenset({term}.union(*(step.covered for step in steps)))
                yield Found({**bound, "axis": arguments(term)["dim"]}, covered)

    def _steps(self, outputs: Sequence[Node], shape: list[int]) -> list[Found]:
        steps: list[Found] = []
        for t in reversed(range(len(outputs))):
            known = {"shape": shape, "t": t} | ({"state": steps[-1].bound["previous"]} if steps else {})
            reads = output.match(outputs[t], Found(known))
            step = next((step for found in reads for step in update.match(found.bound["state"], found)), None)
            if step is None or (steps and _common(step) != _common(steps[0])):
                return []
            steps.append(step)
        return steps


def _common(step: Found) -> dict[str, Any]:
    return {name: None if name in _PER_STEP else bound for name, bound in step.bound.items()}


def _state_shapes(last_output: Node) -> list[list[int]]:
    """The shapes of the tensors that the last output could have been read from."""
    nodes = [last_output]
    for _ in range(5):
        nodes += [arg for node in nodes for arg in node.all_input_nodes if arg not in nodes]
    sums = [node for node in nodes if node.target in (aten.add.Tensor, aten.addcmul.default) and is_tensor(node)]
    return [list(value(max(sums)).shape)] if sums and value(max(sums)).dim() > 1 else []


class GatedLinearAttention(Rule):
    op = ops.gated_linear_attention
    pattern = Loop()
    also_replaces = ("final",)

    def check(self, m: Match) -> None:
        *leading, keys, values = m.shape
        is_flat = not leading or ("bare_query" not in m and "bare_value" not in m)
        require(is_flat, "a vector is broadcast across the state's leading axes")
        if "summed" in m:
            require([axis % len(m.shape) for axis in m.summed or ()] == [len(leading)], "the sum is not over the keys")
        for x, size in zip(_sequences(m), (keys, keys, values, keys), strict=True):
            is_whole = same_shape(x.shape, [*leading, len(m.outputs), size]) and x.is_floating_point()
            require(is_whole, "the loop does not run over every token of floating-point tensors of one shape")
        require(same_shape(m.previous.shape, m.shape), "the first state is broadcast")
        is_stacked = m.out.dim() == len(m.shape) and same_shape(_sequences(m)[2].movedim(-2, m.axis).shape, m.out.shape)
        is_one_token = m.outputs[0].dim() < m.out.dim() or same_shape([m.outputs[0].size(m.axis)], [1])
        require(is_stacked and is_one_token, "the outputs are reshaped before they are joined")

    def result(self, m: Match) -> Sequence[Tensor]:
        scale = math.prod(float(factor) for factor in (m.on_query, m.on_output) if factor is not None)
        query, key, values, decay = _sequences(m)
        decay = decay.to(m.exponent.dtype).exp() if "exponent" in m else decay
        values = values.to(promote_types(values.dtype, m.out.dtype))
        first = m.previous.to(promote_types(m.previous.dtype, m.final.dtype))
        out, final = ops.gated_linear_attention(query, key, values, decay, first, scale)
        return out.movedim(-2, m.axis), final


def _sequences(m: Match) -> list[Tensor]:
    """The query, key, value and decay, each with its tokens on the last axis but one."""
    pairs = [(getattr(m, name), getattr(m, f"{name}_axis")) for name in ("query", "key", "value", "decay")]
    return [x if x.dim() < 2 or axis == x.dim() - 2 else x.movedim(axis, -2) for x, axis in pairs]
