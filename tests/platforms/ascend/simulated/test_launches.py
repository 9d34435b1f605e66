"""What saves launches and memory: packed attention, pieces of equal choice, halves and tables."""

import copy

import pytest
import qwen
import torch
import torch.nn.functional as F
from helpers import Function, assert_within_policy, in_fp32
from machine import launched_by, needs_mindiesd, on_npu, only_a2
from simulator import CHIP, calls, waits

import rewriter
from rewriter.platforms.ascend import attention, chosen_rows, vendor


def test_a_join_launches_a_copy_for_each_strided_part():
    x = on_npu(torch.randn(4, 4))
    assert launched_by(torch.cat, [x, x]).total() == 1
    assert launched_by(torch.stack, [x[:, 0], x[0], x[:, 1]]).total() == 3
    assert launched_by(torch.cat, [x] * 70).total() == (1 if CHIP == "a5" else 4)


@pytest.mark.skipif(CHIP == "a2", reason="its launches are counted exactly elsewhere")
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.slow)])
def test_a_block_launches_less_than_in_eager(dtype):
    reference, inputs = qwen.tiny(dtype=dtype).npu(), on_npu(qwen.inputs(dtype=dtype, valid=[3, 9]))
    model = rewriter.optimize(copy.deepcopy(reference), strict=True)
    model(**inputs), reference(**inputs)
    assert launched_by(model, **inputs).total() < launched_by(reference, **inputs).total()


@only_a2
@pytest.mark.parametrize("heads_first", [True, False])
def test_large_padding_masks_are_never_made(monkeypatch, heads_first):
    def attend(q, k, v, kept):
        q, k, v = (x if heads_first else x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, kept[:, None, None], scale=0.3, enable_gqa=True)
        return out if heads_first else out.transpose(1, 2)

    def noting(*args, **options):
        seen.append((args[4], options.get("atten_mask") is not None))
        return real(*args, **options)

    operands = [torch.randn(3, heads, tokens, 8) for heads, tokens in [(4, 5), (2, 7), (2, 7)]]
    operands = [x if heads_first else x.transpose(1, 2).contiguous() for x in operands]
    model, layout = rewriter.optimize(Function(attend), strict=True), "BNSD" if heads_first else "BSND"
    gaps = torch.tensor([[1, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1], [0, 0, 1, 0, 1, 0, 0]]).bool()
    model(*on_npu([*operands, gaps]))
    real, seen = vendor.torch_npu().npu_fusion_attention, []
    monkeypatch.setattr(vendor.torch_npu(), "npu_fusion_attention", noting)
    for large, kept, way in [
        (3 * 5 * 7 + 1, gaps, (layout, True)),
        (3 * 5 * 7, gaps, ("TND", False)),
        (1, gaps[[2, 2, 2]], (layout, False)),
        (1, gaps | True, (layout, False)),
        (1, gaps & torch.tensor([[True], [False], [True]]), (layout, True)),  # a sample with no key
    ]:
        monkeypatch.setattr(attention, "_LARGE_MASK", large)
        seen.clear()
        torch.testing.assert_close(model(*on_npu([*operands, kept])).cpu(), attend(*operands, kept))
        assert seen == [way]


@only_a2
@needs_mindiesd
@pytest.mark.slow
def test_an_edit_model_selects_rows_for_each_piece(monkeypatch):
    def noting(*args):
        selects.append((result := real(*args)).numel())
        return result

    reference = qwen.tiny("edit", torch.bfloat16).npu()
    inputs, precise = on_npu(qwen.inputs("edit", torch.bfloat16)), torch.nn.Module.float(copy.deepcopy(reference))
    expected, exact = reference(**inputs), precise(**in_fp32(inputs))
    model = rewriter.optimize(copy.deepcopy(reference), strict=True)
    model(**inputs)
    real, selects, found = chosen_rows._by_piece, [], []
    monkeypatch.setattr(chosen_rows, "_by_piece", noting)
    for large in (chosen_rows._LARGE, 1):
        monkeypatch.setattr(chosen_rows, "_LARGE", large)
        selects.clear(), waits.clear()
        result = model(**inputs)
        found.append((len(selects), max(selects), waits.total()))
        assert_within_policy(result, expected, exact)
    blocks, (by_token, by_piece) = len(model.transformer_blocks), found
    assert by_token[0] == by_piece[0] == 6 * blocks
    assert by_piece[1] <= by_token[1] / 2 and by_piece[2] == by_token[2] + blocks


@only_a2
@needs_mindiesd
def test_each_token_gets_the_row_that_it_chose(monkeypatch):
    def block(x, rows, index):
        scale, gate = (torch.where(index[..., None] == 0, a, b) for a, b in rows.unflatten(0, (2, 2)))
        return x + gate * (F.layer_norm(x, (8,)) * (1 + scale) + rows[0])

    monkeypatch.setattr(chosen_rows, "_LARGE", 1)
    model, x, rows = rewriter.optimize(Function(block), strict=True), torch.randn(2, 12, 8), torch.randn(4, 2, 1, 8)
    for firsts in ([4, 4], [6, 8], [0, 12], [5, 3]):
        index = (torch.arange(12) >= torch.tensor(firsts)[:, None]).int()
        torch.testing.assert_close(model(*on_npu([x, rows, index])).cpu(), block(x, rows, index))
    assert {site.kernel for site in rewriter.report(model).matches} == {"adaln", "addcmul_by_piece"}


@pytest.mark.skipif(CHIP == "duo", reason="it lacks the operator")
def test_swiglu_on_slices():
    def taken(x):
        part = x[..., 2:]
        return F.silu(x[..., :5]) * x[..., 5:], F.silu(part[..., :4]) * part[..., -4:]

    def declined(x):
        return F.silu(x[..., :5]) * x[..., 4:9], F.silu(x[..., ::2]) * x[..., 1::2], F.silu(x[:2]) * x[2:]

    x = torch.randn(4, 3, 10)
    model = rewriter.optimize(Function(lambda x: (taken(x), declined(x))), strict=True)
    model(x.npu())
    calls.clear()
    torch.testing.assert_close(model(x.npu()), (taken(x), declined(x)), check_device=False)
    assert calls == {"npu_swiglu": 2}
