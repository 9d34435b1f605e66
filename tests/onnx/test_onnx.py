"""The ONNX export, checked by onnx.checker and run by onnxruntime."""

import functools
import math
import sys
from collections import Counter

import pytest
import qwen
import torch
import torch.nn.functional as F
import toys
from helpers import Function
from torch import nn
from torch.utils._pytree import tree_leaves

import rewriter
from rewriter import ops
from rewriter.ops.op import Op

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

STANDARD = {"RMSNormalization": "rms_norm", "RotaryEmbedding": "rope", "Attention": "attention"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def checked(path):
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    values = [*model.graph.input, *model.graph.value_info, *model.graph.output]
    types = {x.type.tensor_type.elem_type for x in values} | {x.data_type for x in model.graph.initializer}
    assert not types & {onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128}
    return model


def fused(model):
    """The nodes that stand for ops. A function's name may end in a number."""
    nodes = (node for node in model.graph.node if node.domain or node.op_type in STANDARD)
    return Counter(node.op_type.rstrip("_0123456789") for node in nodes)


def qwen_nodes(blocks):
    names = {op: name for name, op in STANDARD.items()}
    unused = Counter(modulated_norm=1, gelu_mlp=1, gated_residual=2)  # nothing reads the last block's text stream
    return {names.get(op, op): count - unused[op] for op, count in qwen.counts(blocks).items()}


def assert_runs_like(model, path, args=(), kwargs=None, **numbers):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    tensors = [x.numpy() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    feed = {given.name: x for given, x in zip(session.get_inputs(), tensors, strict=True)}
    actual = session.run(None, feed | {name: torch.tensor(x).numpy() for name, x in numbers.items()})
    expected = tree_leaves(model(*args, **(kwargs or {})))
    torch.testing.assert_close([torch.from_numpy(x) for x in actual], expected, rtol=1e-4, atol=2e-5)


def exported(model, path, *args, **options):
    model = model if isinstance(model, nn.Module) else Function(model)
    rewriter.export(model, path, args, **options)
    assert_runs_like(model, path, args)
    return checked(path)


@pytest.mark.parametrize(("variant", "blocks"), [("base", 3), pytest.param("edit", 1, marks=pytest.mark.slow)])
def test_qwen_image(path, capfd, variant, blocks):
    model, inputs = qwen.tiny(variant, blocks=blocks), qwen.inputs(variant, valid=[9, 4])
    remarks = "\n".join(rewriter.export(model, path, kwargs=inputs))
    assert capfd.readouterr().out == ""
    written = checked(path)
    assert fused(written) == qwen_nodes(blocks)
    assert "img_in.weight" in {x.name for x in written.graph.initializer}
    assert f"{qwen.counts(blocks)['rope']} rope" in remarks
    assert qwen.__file__.rpartition("tests")[0].encode() not in path.read_bytes()
    assert written.ir_version == 11
    for node in (node for node in written.graph.node if node.op_type == "Attention"):
        assert len(node.input) == 3 and ("softmax_precision", 1) in {(x.name, x.i) for x in node.attribute}
    assert_runs_like(model, path, kwargs=qwen.inputs(variant, text=13, valid=[2, 7]))
    if variant == "edit":  # its code makes a list with an entry for each token
        assert "hidden_states float32[2, 32, 16]" in remarks and "baked in: img_shapes=[[(1, 4, 6)" in remarks
    else:
        assert "hidden_states float32[batch, hidden_states_1, 16]" in remarks and "img_shapes_1=4" in remarks
        for batch, grid in [(1, (7, 3)), (3, (2, 10))]:
            inputs = qwen.inputs(batch=batch, grid=grid, text=5, valid=[4] * batch)
            assert_runs_like(model, path, kwargs=inputs, img_shapes_1=grid[0], img_shapes_2=grid[1])


def test_like_blocks_are_copied_with_their_own_weights_and_one_sample_leaves_the_batch_open(path):
    model = toys.Stack(4)
    model.blocks[2].mlp[1] = nn.ReLU()
    assert fused(exported(model, path, torch.randn(1, 5, 16))) == {"RMSNormalization": 5, "gelu_mlp": 3}
    assert_runs_like(model, path, (torch.randn(3, 2, 16),))


class Telling(toys.Block):
    def forward(self, x, factor):
        self.notes["hidden"] = self.norm(x)
        return super().forward(x) * factor


class Reading(toys.Stack):
    """Its blocks get other numbers, leave a tensor behind, and have their results written to."""

    def forward(self, x):
        for block, factor in zip(self.blocks, (1.0, 1.0, 2.0, 2.0, 1.0), strict=True):
            block.notes = {}
            x = block(x, factor).add_(1)
        return x + self.blocks[1].notes["hidden"]


def test_blocks_that_only_look_alike_are_not_copied(path):
    exported(Reading(5, Telling), path, torch.randn(2, 16))


SIZE_DEPENDENT = {
    "a branch": lambda x: x * (2 if x.size(2) > 4 else 3),
    "a count of parts": lambda x: torch.cat([part.softmax(2) for part in x.split(4, 2)], 2),
    "a scale": lambda x: (x @ x.mT / x.size(2)).softmax(-1) @ x,
    "a window": lambda x: F.adaptive_avg_pool2d(x, (2, 2)),
}


@pytest.mark.parametrize("name", SIZE_DEPENDENT)
def test_a_size_that_the_graph_takes_for_granted_is_fixed(path, name):
    model = Function(SIZE_DEPENDENT[name])
    sizes = exported(model, path, torch.randn(2, 3, 6, 8)).graph.input[0].type.tensor_type.shape.dim
    assert (sizes[0].dim_param, sizes[2].dim_value) == ("batch", 6)
    assert_runs_like(model, path, (torch.randn(5, 3, 6, 8),))


def test_a_batch_of_one_stays_fixed_if_any_input_needs_that(path):
    exported(lambda x, t: x * torch.stack([u * 2 for u in t]).mean(), path, torch.randn(1, 4), torch.randn(1))


class Comparing(toys.Block):
    def forward(self, x, context, count):
        return super().forward(x) / count + (x if context is x else 2 * context)


class Alternating(toys.Stack):
    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = block(x, x, x.size(index % 2))
        return x


def test_copies_keep_their_own_sizes_and_what_their_arguments_share(path):
    exported(model := Alternating(4, Comparing), path, torch.randn(4, 4, 16))
    assert_runs_like(model, path, (torch.randn(3, 7, 16),))


@pytest.mark.slow
def test_a_bf16_model_on_the_meta_device_gives_its_structure(path):
    with torch.device("meta"):
        model = qwen.tiny(dtype=torch.bfloat16, blocks=1)
    inputs = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in qwen.inputs(dtype=torch.bfloat16).items()}
    remarks = rewriter.export(model, path, kwargs=inputs)
    written = checked(path)
    assert fused(written) == qwen_nodes(1)
    assert "img_in.weight" in {x.name for x in written.graph.input}
    assert "for review" in remarks[-1]


def test_bf16_weights_keep_their_bits(path):
    model = toys.Stack(1).bfloat16()
    assert "cannot load on a CPU" in rewriter.export(model, path, (torch.randn(2, 16).bfloat16(),))[-1]
    (weight,) = (x for x in checked(path).graph.initializer if x.name == "head.weight")
    assert weight.data_type == onnx.TensorProto.BFLOAT16
    assert weight.raw_data == model.head.weight.view(torch.int16).numpy().tobytes()


def test_attention(path):
    sdpa = F.scaled_dot_product_attention

    def attend(q, k, v, keep, bias):
        swapped = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
        return (
            sdpa(q, k, v, keep),
            sdpa(q, k, v, keep[0, 0]),
            sdpa(q, k, v, keep[:, :, 1:2]),
            sdpa(q, k, v, keep[..., :1]),
            sdpa(q, k, v, bias[1, 3:4]),
            sdpa(q, k, v, bias[2, 1:2], scale=0.7),
            sdpa(q, k, v, bias, scale=0.7),
            sdpa(q, k, v, is_causal=True),
            sdpa(k, q, q, is_causal=True),
            sdpa(q, q, q, is_causal=True),
            sdpa(q, k, v, scale=-0.5),
            sdpa(q, k[:, :2], v[:, :2], bias, enable_gqa=True),
            sdpa(*swapped, keep).transpose(1, 2),
            sdpa(q, k[:1], v[:1, :1]),
            sdpa(q[0], k[0], v[0], bias),
            sdpa(q[0, 0], k[0, 0], v[0, 0]),
            sdpa(*(x.unflatten(1, (2, 2)) for x in (q, k, v)), keep[:, None]),
        )

    keep, bias = torch.rand(2, 1, 5, 7) > 0.3, torch.randn(4, 5, 7)
    keep[0, 0, 2], bias[1, 3], bias[2, 1, :3] = False, -math.inf, -math.inf  # two queries that see no key
    bias[3, 0] = torch.finfo().min
    inputs = torch.randn(2, 4, 5, 8), torch.randn(2, 4, 7, 8), torch.randn(2, 4, 7, 6), keep, bias
    assert fused(exported(attend, path, *inputs)) == {"Attention": 17}


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_standard_only_where_a_pair_has_one_angle(path, interleaved):
    def doubled(half):
        return half.repeat_interleave(2, -1) if interleaved else torch.cat([half, half], -1)

    held = doubled(torch.randn(5, 4))

    def rotate(x, angles, free):
        def turn(x, table):
            return x * table.cos() + ops.quarter_turn(x, interleaved) * table.sin()

        table, edited = doubled(angles), doubled(angles * 2)
        edited[:, 0] = 1
        standard = turn(x, table), turn(x.transpose(1, 2), table[:, None]), turn(x[0], table), turn(x, held)
        return *standard, turn(x, free), turn(x, edited), turn(x, table.roll(1, -1) if interleaved else table + free)

    written = exported(rotate, path, torch.randn(2, 3, 5, 8), torch.randn(5, 4), torch.randn(5, 8))
    assert fused(written) == {"RotaryEmbedding": 4, "rope": 3}


def test_norms(path):
    def normalize(x, weight, scale):
        return (
            x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2),
            F.rms_norm(x, (8,), weight),
            ops.rms_norm(x, scale, 1e-6),
            ops.rms_norm(x.double(), None, 1e-6),
            F.layer_norm(x, (8,)) * (1 + scale) + weight,
            (x * 0 + 1e-9).log(),
        )

    written = exported(normalize, path, torch.randn(2, 3, 8), torch.randn(8), torch.randn(2, 1, 8))
    assert fused(written) == {"RMSNormalization": 2, "rms_norm": 2, "modulated_norm": 1}


@Op
def scaled_halves(x: torch.Tensor, bias: torch.Tensor | None, factor: float) -> tuple[torch.Tensor, torch.Tensor]:
    first, second = ops.swiglu(x, x, "silu").chunk(2, -1)
    return first * factor, second + torch.tensor([1.0, 2.0])


@pytest.mark.slow
def test_other_ops_are_functions(path):
    def mix(x, y):
        return (
            scaled_halves(x, None, 2.0),
            scaled_halves(x, None, 3.0)[0],
            ops.gated_linear_attention(x, x, y, x.sigmoid()),
            ops.gated_residual(x, x, x),
            ops.gated_residual(y, y, y),
        )

    written = exported(mix, path, torch.randn(2, 5, 4), torch.randn(2, 5, 3))
    assert fused(written) == {"scaled_halves": 2, "gated_linear_attention": 1, "gated_residual": 2}
    names = {"scaled_halves", "scaled_halves_2", "swiglu", "gated_linear_attention", "gated_residual"}
    assert {function.name for function in written.functions} == names


@functools.cache
def turns(tokens):
    return torch.polar(torch.ones(tokens, 8), torch.arange(tokens * 8.0).view(tokens, 8))


class Turning(toys.Block):
    def forward(self, x):
        return torch.view_as_real(torch.view_as_complex(super().forward(x).unflatten(-1, (8, 2))) * turns(len(x)))


@pytest.mark.parametrize(
    ("stage", "nodes"),
    [("captured", {}), ("normalized", {}), ("fused", {"RMSNormalization": 1, "gelu_mlp": 1, "RotaryEmbedding": 1})],
)
def test_stages_leave_caches_real(path, stage, nodes):
    turns.cache_clear()
    assert fused(exported(Turning(), path, torch.randn(3, 16), stage=stage)) == nodes
    assert type(turns(3)) is torch.Tensor


def test_attributes_stay_as_they_were(path):
    class Counting(nn.Module):
        step = 0

        def forward(self, x):
            self.step += 1
            return x * self.step

    model = Counting()
    exported(model, path, torch.randn(2))
    assert model.step == 1


def test_an_optimized_model_stays_optimized(path):
    model = rewriter.optimize(toys.Stack(), backend="eager")
    written = exported(model, path, torch.randn(2, 16), disable=["gelu_mlp"])
    assert fused(written) == {"RMSNormalization": 4}
    assert rewriter.report(model).counts == toys.COUNTS


def test_inputs_and_outputs_have_their_own_names(path):
    class Model(nn.Module):
        def forward(self, x, pair, unused):
            x += pair[0] * pair[1]
            return {"sum": x, "again": x, "pair_0": pair[0], "count": 3}

    x = torch.ones(2)
    remarks = rewriter.export(Model(), path, (x, (x, 2), x))
    graph = checked(path).graph
    assert [item.name for item in graph.input] == ["x", "pair_0", "unused"]
    assert [item.name for item in graph.output] == ["sum", "again", "pair_0_2"]
    assert remarks[-2:] == [
        "Arguments that are baked in: pair_1=2.",
        "Results that are not tensors are left out: count.",
    ]
    assert x.tolist() == [1, 1]


def test_external_weights_move_with_their_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("rewriter.onnx.file.EXTERNAL_DATA_BYTES", 0)
    model, x, folder = toys.Stack(1), torch.randn(2, 16), tmp_path / "first"
    folder.mkdir()
    assert "stack.onnx.data" in rewriter.export(model, folder / "stack.onnx", (x,))[-1]
    folder = folder.rename(tmp_path / "second")
    assert sorted(file.name for file in folder.iterdir()) == ["stack.onnx", "stack.onnx.data"]
    checked(folder / "stack.onnx")
    assert_runs_like(model, folder / "stack.onnx", (x,))


@pytest.mark.slow
def test_a_model_over_2_gb(path):
    model, x = toys.Stack(3, width=7168), torch.randn(2, 7168)
    rewriter.export(model, path, (x,))
    assert path.with_name("model.onnx.data").stat().st_size > 2**31
    onnx.checker.check_model(path)
    assert_runs_like(model, path, (x,))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Function(lambda x: x if x.sum() > 0 else -x), "as one graph"),
        (Function(lambda x: ops.rms_norm(x[x[:, 0] > 0], None, 1e-6)), "depend on data"),
        (Function(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)), "no dropout"),
        (Function(lambda x: None), "no tensor"),
        (nn.BatchNorm1d(4), "keeps no state"),
    ],
)
def test_what_onnx_cannot_hold_is_refused(path, model, message):
    with pytest.raises(rewriter.RewriteError, match=message):
        rewriter.export(model, path, (torch.randn(3, 4),))
    assert not list(path.parent.iterdir())


def test_the_lowered_stage_is_refused(path):
    with pytest.raises(ValueError, match="no ONNX form"):
        rewriter.export(toys.Block(), path, (torch.randn(2, 16),), stage="lowered")


def test_a_missing_package_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(rewriter.RewriteError, match=r"needs onnxscript: pip install 'rewriter\[onnx\]'"):
        rewriter.export(toys.Block(), path, (torch.randn(2, 16),))
