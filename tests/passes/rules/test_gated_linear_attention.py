import pytest
import torch
from helpers import Function, Spy, assert_matches, assert_within_policy, error, rewrite

import rewriter
from rewriter import ops
from rewriter.platforms.cpu.recurrence import KERNELS

OP = "gated_linear_attention"


def operands(*leading, tokens=5, keys=4, values=4):
    query, key, decay = torch.randn(3, *leading, tokens, keys)
    return query, key, torch.randn(*leading, tokens, values), decay.sigmoid()


def one_head(q, k, v, g):
    state, out = q.new_zeros(k.size(1), v.size(1)), []
    for t in range(len(q)):
        state = g[t][:, None] * state + torch.outer(k[t], v[t])
        out.append(0.3 * q[t] @ state)
    return torch.stack(out), state


def heads(q, k, v, g, state=None, change=lambda t, state: state):
    state = q.new_zeros(*k.shape[:-2], k.size(-1), v.size(-1)) if state is None else state
    out = []
    for t in range(q.size(-2)):
        state = change(t, g[..., t, :, None] * state + k[..., t, :, None] * v[..., t, None, :])
        out.append((q[..., t, None, :] @ state).squeeze(-2) * 0.3)
    return torch.stack(out, -2), state


def einsums_tokens_first(q, k, v, g):
    state, out = q.new_zeros(q.size(0), q.size(2), k.size(3), v.size(3)), torch.empty_like(v)
    for t in range(q.size(1)):
        state = state * g[:, t].unsqueeze(-1) + torch.einsum("bhk,bhv->bhkv", k[:, t], v[:, t])
        out[:, t] = torch.einsum("bhkv,bhk->bhv", state, q[:, t])
    return out


def log_decays_and_slices(q, k, v, g):
    state, out = q.new_zeros(*k.shape[:-2], k.size(-1), v.size(-1)), torch.zeros_like(v)
    for t in range(q.size(1)):
        state = state * g[:, t].exp()[..., None] + k[:, t, :, None] * v[:, t, None]
        out[:, t : t + 1] = q[:, t : t + 1] @ state
    return out


def in_place_sums(q, k, v, g):
    state, out = q.new_zeros(*k.shape[:-2], k.size(-1), v.size(-1)), []
    for qt, kt, vt, gt in zip(*(x.unbind(2) for x in (q, k, v, g)), strict=True):
        state.mul_(gt[..., None]).add_(kt[..., None] @ vt[..., None, :])
        out.append((qt[..., None] * state).sum(-2, keepdim=True))
    return torch.cat(out, 2), state


@pytest.mark.parametrize(
    ("loop", "leading"),
    [
        (one_head, ()),
        (heads, (4, 4)),
        (einsums_tokens_first, (2, 4)),
        (in_place_sums, (2, 3)),
        (log_decays_and_slices, (2,)),
    ],
)
def test_spellings(loop, leading):
    spy = Spy()
    assert_matches(OP, loop, *operands(*leading), backend=spy)
    assert not spy.operators & {"aten.select", "aten.unbind", "aten.matmul", "aten.einsum"}


def test_a_given_state_with_the_plain_form():
    assert_matches(OP, heads, *operands(2, values=6), torch.randn(2, 4, 6), kernels={OP: "plain"})


def decay_on_the_values(q, k, v, g):
    state, out = k[:4], []
    for t in range(5):
        state = g[t][None] * state + torch.outer(k[t], v[t])
        out.append(q[t] @ state)
    return torch.stack(out)


def read_before_the_update(q, k, v, g):
    state, out = k[:4], []
    for t in range(5):
        out.append(q[t] @ state)
        state = g[t][:, None] * state + torch.outer(k[t], v[t])
    return torch.stack(out), state


def backwards(q, k, v, g):
    state, out = k[:4], []
    for t in reversed(range(5)):
        state = g[t][:, None] * state + torch.outer(k[t], v[t])
        out.append(q[t] @ state)
    return torch.stack(out)


def one_odd_step(*inputs):
    return heads(*inputs, change=lambda t, state: state * 2 if t == 2 else state)


def a_state_is_kept(*inputs):
    states = []
    return heads(*inputs, change=lambda t, state: states.append(state) or state), states[1]


@pytest.mark.parametrize(
    "loop", [decay_on_the_values, read_before_the_update, backwards, one_odd_step, a_state_is_kept]
)
def test_look_alikes(loop):
    assert OP not in rewrite(loop, *operands()).counts


@pytest.mark.parametrize("tokens", [1, 63, 64, 150])
@pytest.mark.parametrize("decays", [(0, 1e-30, 1e-4, 0.5, 1), (0.99, 1), (-0.9, 1.05)])
def test_the_op_and_its_kernel_at_any_decay_and_length(tokens, decays):
    q, k, v, g = operands(2, tokens=tokens, keys=5, values=37)
    g, state = torch.tensor(decays)[torch.randint(len(decays), g.shape)], torch.randn(2, 5, 37)
    expected = heads(*(x.double() for x in (q, k, v, g, state)))
    for form in (ops.gated_linear_attention, KERNELS[0].run):
        assert all(error(*pair) < 1e-5 for pair in zip(form(q, k, v, g, state, 0.3), expected, strict=True))


def test_a_loop_that_is_traced_with_fixed_sizes():
    assert_matches(OP, heads, *operands(2, tokens=24))


def test_a_direct_call_gets_the_kernel():
    report = assert_matches(OP, ops.gated_linear_attention, *operands(2, tokens=70))
    assert report.matches[0].kernel == "cpp_recurrence"


def test_a_long_loop_runs_as_written():
    def loop(x):
        for _ in range(513):
            x = x * 0.999
        return x

    model, x = rewriter.optimize(Function(loop), backend="eager"), torch.randn(3)
    with pytest.warns(rewriter.RewriteWarning, match="more than 512 steps.*rewriter.ops.gated_linear_attention"):
        assert_within_policy(model(x), loop(x))
