"""Checks the simulator's arithmetic against PyTorch's own operators and the vendor's documented limits."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from machine import needs_norm_rope_concat
from simulator import CHIP, calls
from simulator.operators.limits import ContractError
from torch import Tensor, ones, randn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

mindiesd = pytest.importorskip("mindiesd")
npu = torch.ops.npu
HALF = torch.float16 if CHIP == "duo" else torch.bfloat16
CAUSAL_MASK = ones(2048, 2048, dtype=torch.bool).triu(1)

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)


def only_on(*chips: str) -> pytest.MarkDecorator:
    return pytest.mark.skipif(CHIP not in chips, reason=f"only on {', '.join(chips)}")


not_on_duo = only_on("a2", "a3", "a5")


def run(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `operator`, checking what all kernels owe: one count, and outputs as the meta kernel has them."""
    before = calls.copy()
    result = operator(*args, **kwargs)
    meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
    promised = operator(*meta_args, **meta_kwargs)
    assert calls - before == {operator.__name__: 1}
    for real, meta in zip(tree_leaves(result), tree_leaves(promised), strict=True):
        if isinstance(real, Tensor):
            assert (real.shape, real.dtype, real.is_contiguous()) == (meta.shape, meta.dtype, True)
    return result


def assert_rounds_from(actual: Tensor, exact: Tensor) -> None:
    assert_close(actual, exact.to(actual.dtype))


def refuses(reason: str, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    before = calls.copy()
    with pytest.raises(ContractError, match=reason):
        operator(*args, **kwargs)
    assert calls == before


def sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True, **options)


class TestActivations:
    @every_dtype
    @pytest.mark.parametrize("approximate", ["none", "tanh"])
    def test_gelu(self, dtype: torch.dtype, approximate: str) -> None:
        x = randn(8, 5, dtype=dtype).T
        exact = F.gelu(x.double(), approximate=approximate)
        assert_rounds_from(run(npu.npu_gelu, x, approximate=approximate), exact)

    @every_dtype
    def test_fast_gelu(self, dtype: torch.dtype) -> None:
        x = torch.linspace(-100, 100, 801, dtype=dtype)
        assert_rounds_from(run(npu.npu_fast_gelu, x), F.silu(1.702 * x.double()) / 1.702)

    @every_dtype
    def test_geglu(self, dtype: torch.dtype) -> None:
        x = randn(3, 8, dtype=dtype)
        left, right = x.double().chunk(2, -1)
        assert_rounds_from(run(npu.npu_geglu, x)[0], left * F.gelu(right, approximate="tanh"))
        assert_rounds_from(run(npu.npu_geglu, x, -1, 0, True)[0], F.gelu(left) * right)

    @only_on("a2", "a3")
    @every_dtype
    def test_swiglu(self, dtype: torch.dtype) -> None:
        x = randn(4, 6, dtype=dtype)
        assert_rounds_from(run(npu.npu_swiglu, x, 0), F.silu(x[:2].double()) * x[2:].double())
        refuses("contiguous", npu.npu_swiglu, x.T)
        refuses("even", npu.npu_swiglu, randn(3))
        refuses("empty", npu.npu_swiglu, randn(0, 2))

    def test_limits(self) -> None:
        for operator in (npu.npu_gelu, npu.npu_fast_gelu, npu.npu_geglu):
            refuses("rank", operator, randn([2] * 9))
            refuses("float64", operator, randn(2).double())
        refuses("approximate", npu.npu_gelu, randn(2), approximate="erf")
        refuses("approximate", npu.npu_geglu, randn(2), -1, 2)
        refuses("dim", npu.npu_geglu, randn(2), 1)


class TestNorms:
    @every_dtype
    @pytest.mark.parametrize("axes", [(16,), (3, 16)])
    def test_rms_norm(self, dtype: torch.dtype, axes: tuple[int, ...]) -> None:
        x, gamma = randn(2, 3, 16, dtype=dtype), randn(axes, dtype=dtype)
        y, rstd = run(npu.npu_rms_norm, x, gamma, 0.1)
        assert_rounds_from(y, F.rms_norm(x.double(), axes, gamma.double(), 0.1))
        assert_rounds_from(y, x * rstd * gamma)

    @every_dtype
    def test_add_rms_norm(self, dtype: torch.dtype) -> None:
        x1, x2, gamma = randn(3, 16, dtype=dtype)
        y, rstd, total = run(npu.npu_add_rms_norm, x1, x2, gamma)
        assert_rounds_from(y, F.rms_norm(x1.double() + x2, (16,), gamma.double(), 1e-6))
        assert_close(total, x1 + x2)
        assert rstd.isnan().all() == (CHIP == "duo")

    def test_rms_norm_limits(self) -> None:
        x, gamma = randn(2, 16), ones(16)
        refuses("rank", npu.npu_rms_norm, x[0], gamma)
        refuses("gamma must have a shape", npu.npu_rms_norm, x, ones(1))
        refuses("gamma must have a dtype", npu.npu_rms_norm, x, gamma.half())
        refuses("gamma must have a dtype", npu.npu_add_rms_norm, x.half(), x.half(), gamma)
        refuses("x2 must have a shape", npu.npu_add_rms_norm, x, x[:1], gamma)
        refuses("empty", npu.npu_add_rms_norm, x[:0], x[:0], gamma)

    @not_on_duo
    @every_dtype
    @pytest.mark.parametrize("modulation_shape", [(2, 8), (2, 1, 8), (2, 3, 8)])
    def test_adaln(self, dtype: torch.dtype, modulation_shape: tuple[int, ...]) -> None:
        norm = torch.nn.LayerNorm(8, eps=0.1, dtype=dtype).requires_grad_(False)
        norm.weight.normal_()
        norm.bias.normal_()
        x = randn(2, 3, 8, dtype=dtype)
        scale, shift = randn(2, *modulation_shape, dtype=dtype)
        actual = mindiesd.layernorm_scale_shift(norm, x, scale, shift)
        scale, shift = (modulation.double().view(2, -1, 8) for modulation in (scale, shift))
        assert_rounds_from(actual, norm.double()(x.double()) * (1 + scale) + shift)
        assert calls == {"adaln_v2" if CHIP == "a5" else "adaln": 1}

    @pytest.mark.parametrize(
        "name", [pytest.param("adaln", marks=only_on("a2", "a3")), pytest.param("adaln_v2", marks=not_on_duo)]
    )
    def test_adaln_limits(self, name: str) -> None:
        adaln, x, scale = getattr(torch.ops.mindiesd, name), randn(2, 3, 8), randn(2, 8)
        run(adaln, x, scale, scale)
        refuses("rank", adaln, x[0, 0], scale, scale)
        refuses("empty", adaln, x[:, :0], scale, scale)
        refuses("scale must have a shape", adaln, x, scale[:1], scale)
        refuses("shift must have a shape", adaln, x, scale, x)
        refuses("scale must have a dtype", adaln, x, scale.half(), scale)
        refuses("weight must have a dtype", adaln, x, scale, scale, ones(8).half())


class TestRotary:
    @every_dtype
    def test_half(self, dtype: torch.dtype) -> None:
        x, angle = randn(2, 5, 3, 128, dtype=dtype), randn(1, 5, 1, 64)
        cos, sin = angle.cos().to(dtype), angle.sin().to(dtype)
        exact = torch.complex(*x.double().chunk(2, -1)) * torch.complex(cos.double(), sin.double())
        actual = run(npu.npu_rotary_mul, x, cos.tile(2), sin.tile(2))
        assert_rounds_from(actual, torch.cat((exact.real, exact.imag), -1))

    @not_on_duo
    def test_interleave(self) -> None:
        x, angle = randn(2, 5, 3, 8), randn(5, 4)
        exact = torch.view_as_complex(x.unflatten(-1, (4, 2))) * torch.exp(1j * angle)[:, None]
        angle = angle.repeat_interleave(2, -1)
        actual = mindiesd.rotary_position_embedding(x, angle.cos(), angle.sin(), "rotated_interleaved")
        assert_close(actual, torch.view_as_real(exact).flatten(-2))

    @not_on_duo
    def test_tables_are_rounded_to_the_input_dtype(self) -> None:
        x, table = randn(5, 3, 8, dtype=HALF), torch.rand(5, 1, 8)
        rounded = table.to(HALF)
        assert torch.equal(npu.npu_rotary_mul(x, table, table), npu.npu_rotary_mul(x, rounded, rounded))

    @pytest.mark.parametrize(
        ("reason", "shape", "table_shape", "mode"),
        [
            ("mode", (1, 5, 3, 128), (1, 5, 1, 128), "other"),
            ("rank", (5, 128), (5, 128), "half"),
            ("even", (1, 5, 3, 7), (1, 5, 1, 7), "half"),
            ("below 896", (1, 5, 3, 896), (1, 5, 1, 896), "half"),
            ("no layout", (1, 5, 3, 128), (1, 5, 1, 64), "half"),
            ("no layout", (1, 5, 3, 128), (5, 1, 128), "half"),
            ("no layout", (1, 2, 1001, 128), (1, 2, 1, 128), "half"),
            pytest.param("no layout", (2, 5, 3, 8), (2, 5, 1, 8), "interleave", marks=not_on_duo),
            pytest.param("no layout", (40, 5, 25, 8), (1, 5, 1, 8), "interleave", marks=not_on_duo),
            pytest.param("be 'half'", (1, 5, 3, 128), (1, 5, 1, 128), "interleave", marks=only_on("duo")),
            pytest.param("be 128", (1, 5, 3, 64), (1, 5, 1, 64), "half", marks=only_on("duo")),
        ],
    )
    def test_limits(self, reason: str, shape: tuple[int, ...], table_shape: tuple[int, ...], mode: str) -> None:
        refuses(reason, npu.npu_rotary_mul, ones(shape), ones(table_shape), ones(table_shape), mode)

    def test_tables_are_sines_and_cosines(self) -> None:
        x = ones(1, 1, 1, 128)
        refuses("table values", npu.npu_rotary_mul, x, x, 2 * x)


@not_on_duo
@pytest.mark.parametrize("attention", [npu.npu_fusion_attention, npu.npu_fusion_attention_v3], ids=str)
class TestFusionAttention:
    @every_dtype
    @pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH"])
    def test_layouts_with_grouped_heads(self, attention: Any, dtype: torch.dtype, layout: str) -> None:
        arrange = {
            "BNSD": lambda x: x,
            "BSND": lambda x: x.transpose(1, 2),
            "BSH": lambda x: x.transpose(1, 2).flatten(2),
            "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
        }[layout]
        q, (k, v) = randn(3, 4, 5, 8, dtype=dtype), randn(2, 3, 2, 7, 8, dtype=dtype)
        actual = run(attention, *map(arrange, (q, k, v)), 4, layout)[0]
        assert_rounds_from(actual, arrange(sdpa(q, k, v, scale=1.0)))

    @pytest.mark.parametrize("causal", [False, True])
    def test_packed_sequences(self, attention: Any, causal: bool) -> None:
        q, k, v = randn(3, 5, 2, 8)
        ends = [2, 5] if attention is npu.npu_fusion_attention else torch.tensor([2, 5])
        options = {"atten_mask": CAUSAL_MASK, "sparse_mode": 2} if causal else {}
        actual = run(attention, q, k, v, 2, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends, **options)[0]
        for part in (slice(0, 2), slice(2, 5)):
            exact = sdpa(*(x[part].transpose(0, 1) for x in (q, k, v)), scale=1.0, is_causal=causal)
            assert_rounds_from(actual[part], exact.transpose(0, 1))

    @pytest.mark.parametrize(("mode", "diagonal"), [(2, 0), (3, 2)])
    def test_causal_modes(self, attention: Any, mode: int, diagonal: int) -> None:
        q, (k, v) = randn(1, 2, 3, 8), randn(2, 1, 2, 5, 8)
        actual = run(attention, q, k, v, 2, "BNSD", atten_mask=CAUSAL_MASK, scale=0.3, sparse_mode=mode)[0]
        assert_rounds_from(actual, sdpa(q, k, v, attn_mask=ones(3, 5).tril(diagonal).bool(), scale=0.3))
        assert_rounds_from(attention(q, k, v, 2, "BNSD", sparse_mode=mode)[0], sdpa(q, k, v, scale=1.0))

    def test_true_drops_and_wholly_masked_rows_need_asking_for(self, attention: Any) -> None:
        q, k, v = randn(3, 1, 2, 4, 8)
        mask = ones(4, 4, dtype=torch.bool).triu()
        refuses("inner_precise=2", attention, q, k, v, 2, "BNSD", atten_mask=mask)
        actual = run(attention, q, k, v, 2, "BNSD", atten_mask=mask, inner_precise=2)[0]
        assert_rounds_from(actual, sdpa(q, k, v, attn_mask=~mask, scale=1.0))

    def test_limits(self, attention: Any) -> None:
        x, keep_all = randn(2, 3, 4, 8), torch.zeros(2, 1, 4, 4, dtype=torch.bool)
        valid = (x, x, x, 3, "BNSD")
        refuses("layout", attention, x, x, x, 3, "NBSD")
        refuses("rank", attention, x, x, x, 3, "BSH")
        refuses("head count", attention, x, x, x, 3, "BSND")
        refuses("multiple", attention, x, x[:, :2], x[:, :2], 3, "BNSD")
        refuses("key .* shape", attention, x, x[:1], x[:1], 3, "BNSD")
        refuses("value must have a dtype", attention, x, x, x.half(), 3, "BNSD")
        refuses("head size", attention, *randn(3, 1, 1, 1, 769), 1, "BNSD")
        refuses("head count", attention, *randn(3, 1, 257, 1, 8), 257, "BNSD")
        refuses("actual_seq_qlen", attention, *randn(3, 4, 2, 8), 2, "TND")
        refuses("mask must have a dtype", attention, *valid, atten_mask=keep_all.float())
        refuses("mask must have a shape", attention, *valid, atten_mask=keep_all[:, :, :1])
        refuses("window", attention, *valid, atten_mask=keep_all, next_tockens=0)
        refuses("2048", attention, *valid, atten_mask=CAUSAL_MASK[:4, :4], sparse_mode=2)
        refuses("above the diagonal", attention, *valid, atten_mask=~CAUSAL_MASK, sparse_mode=2)
        with pytest.raises(NotImplementedError, match="keep_prob"):
            attention(*valid, keep_prob=0.5)


class TestAttentionForward:
    @pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH"])
    @pytest.mark.parametrize("op_type", [pytest.param("fused_attn_score", marks=not_on_duo), "prompt_flash_attn"])
    def test_manual_mode(self, op_type: str, layout: str) -> None:
        q, k, v = randn(3, 2, 3, 5, 16, dtype=HALF)
        kept = (randn(2, 1, 5, 5) > 0) | torch.eye(5, dtype=torch.bool)
        actual = mindiesd.attention_forward(
            q, k, v, kept, head_first=True, opt_mode="manual", op_type=op_type, layout=layout
        )
        assert_rounds_from(actual, sdpa(q, k, v, attn_mask=kept))
        is_prompt = op_type == "prompt_flash_attn" and CHIP != "a5"
        assert calls == {"npu_prompt_flash_attention" if is_prompt else "npu_fusion_attention": 1}

    @only_on("duo", "a2", "a3")
    def test_prompt_attention_limits(self) -> None:
        attention, x = npu.npu_prompt_flash_attention, randn(1, 2, 4, 16).half()
        options = {"num_heads": 2, "input_layout": "BNSD"}
        run(attention, x, x, x, **options)
        refuses("dtype", attention, *[x.float()] * 3, **options)
        refuses("key heads", attention, x, x[:, :1], x[:, :1], **options)
        refuses("head size", attention, *[x.tile(33)] * 3, **options)
        refuses("mask must have a shape", attention, x, x, x, atten_mask=ones(1, 2, 4, 4).bool(), **options)
        refuses("wholly masked", attention, x, x, x, atten_mask=ones(4, 4).bool(), **options)


@needs_norm_rope_concat
class TestNormRopeConcat:
    @every_dtype
    @pytest.mark.parametrize("order", [0, 1])
    def test_values(self, dtype: torch.dtype, order: int) -> None:
        image, text, weights = (randn(size, dtype=dtype) for size in [(3, 2, 5, 3, 8), (3, 2, 4, 3, 8), (4, 8)])
        angle = randn(9, 4)
        sin, cos = (table.to(dtype) for table in (angle.sin(), angle.cos()))
        affine = [x for weight in weights for x in (weight, None)]
        tables = [table.repeat_interleave(2, -1) for table in (sin, cos)]
        actual = torch.ops.mindiesd.norm_rope_concat(*image, *text, *affine, *tables, 4, 4, 1, order, 0.1)

        def joined(streams: list[Tensor]) -> Tensor:
            return torch.cat(streams[::-1] if order else streams, 1).transpose(1, 2)

        for i in range(2):
            x = joined(
                [F.rms_norm(s[i].double(), (8,), weights[j + i].double(), 0.1) for j, s in [(0, image), (2, text)]]
            )
            turned = torch.view_as_complex(x.unflatten(-1, (4, 2))) * torch.complex(cos.double(), sin.double())
            assert_rounds_from(actual[i], torch.view_as_real(turned).flatten(-2))
        assert torch.equal(actual[2], joined([image[2], text[2]]))

    def test_limits(self) -> None:
        operator, x, table = torch.ops.mindiesd.norm_rope_concat, randn(1, 4, 2, 8), ones(4, 8)
        refuses("contiguous", operator, *[x.transpose(1, 2)] * 3)
        refuses("dtype", operator, *[x.half()] * 3, rope_sin=table, rope_cos=table, rope_type=1)
        refuses("length", operator, x, x, x, rope_sin=table.tile(2, 1), rope_cos=table, rope_type=1)
        refuses("needs a weight", operator, x, x, x, norm_type=4)
        refuses("even", operator, *[x[..., :7]] * 3)


class TestChipLimits:
    @only_on("duo")
    def test_duo(self) -> None:
        x = ones(1, 1, 16)
        refuses("bfloat16", npu.npu_gelu, x.bfloat16())
        refuses("32 bytes", npu.npu_rms_norm, ones(2, 4), ones(4))
        refuses("gamma must have a dtype", npu.npu_rms_norm, x.half(), ones(16))
        refuses("not available", npu.npu_swiglu, x)
        refuses("not available", npu.npu_fusion_attention, x, x, x, 1, "BSH")
        refuses("not available", torch.ops.mindiesd.adaln_v2, x, x, x)
        refuses("grouped-query", npu.npu_prompt_flash_attention, *[x.half()] * 3, num_key_value_heads=1)

    @only_on("duo", "a5")
    def test_operators_of_a2_and_a3(self) -> None:
        x = ones(1, 1, 16)
        refuses("not available", torch.ops.mindiesd.adaln, x, x, x)
