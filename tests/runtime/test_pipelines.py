"""A pipeline's components, the regions that a user names, and the code between the blocks."""

import copy
from types import SimpleNamespace

import diffusers
import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import Spy
from torch import nn
from torch.testing import assert_close
from toys import COUNTS, Block, Stack

import rewriter

X = torch.linspace(-1, 2, 96).view(2, 3, 16)


def pipeline(*names):
    return SimpleNamespace(**{name: Stack() for name in names}, scheduler=object())


def optimized(pipe):
    return [x.name for x in rewriter.report(pipe).components if x.is_optimized]


@pytest.mark.parametrize(
    ("denoisers", "components", "expected"),
    [
        (["transformer_2", "transformer"], None, ["transformer_2", "transformer"]),
        (["transformer_2"], None, ["transformer_2"]),
        (["controlnet", "unet"], None, ["unet", "controlnet"]),
        (["dit", "dit2"], None, ["dit", "dit2"]),
        (["unet"], "vae", ["vae"]),
        (["unet"], ["vae", "unet"], ["unet", "vae"]),
        (["unet"], "all", ["unet", "text_encoder", "vae"]),
    ],
)
def test_which_components_are_optimized(denoisers, components, expected):
    pipe = rewriter.optimize(pipeline("text_encoder", *denoisers, "vae"), components=components)
    assert sorted(optimized(pipe)) == sorted(expected)
    for left in (x for x in rewriter.report(pipe).components if not x.is_optimized):
        assert f"list {left.name!r} in `components`" in left.remark
    with pytest.raises(ValueError, match="not optimized"):
        rewriter.report(rewriter.restore(pipe))


def test_lists_of_controlnets_and_a_module_with_two_names():
    pipe = pipeline("dit")
    pipe.controlnets, pipe.model = [Stack(), Stack()], pipe.dit
    rewriter.optimize(pipe, components=["model", "controlnets"])
    assert optimized(pipe) == ["dit", "controlnets.0", "controlnets.1"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: pipeline("unet"), {"components": ["unet", "vea"]}, "vea"),
        (lambda: pipeline("unet"), {"components": []}, "names none"),
        (lambda: pipeline("vae"), {}, "holds no denoiser; name `components` among vae"),
        (Stack, {"components": ["vae"]}, "is a single model"),
        (Stack, {"regions": ["Blok"]}, "Blok"),
        (Stack, {"regions": [3]}, "takes classes"),
    ],
)
def test_a_mistake_leaves_the_model_alone(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rewriter.optimize(model := model(), **options)
    with pytest.raises(ValueError, match="not optimized"):
        rewriter.report(model)


def test_the_report_and_the_file_of_two_experts(tmp_path):
    plain = pipeline("transformer", "transformer_2", "vae")
    pipe = rewriter.optimize(copy.deepcopy(plain), backend="eager")
    pipe.transformer(X), pipe.transformer_2(X)
    rewriter.save(pipe, tmp_path / "file")
    loaded = rewriter.load(copy.deepcopy(plain), tmp_path / "file", max_compiles=0, strict=True)
    assert_close(loaded.transformer_2(X), plain.transformer_2(X))
    for report in map(rewriter.report, (pipe, loaded)):
        assert report.counts == {op: 2 * count for op, count in COUNTS.items()}
        assert [x.counts for x in report.components] == [COUNTS, COUNTS, {}]
        sites = {(site.component, site.module) for site in report.matches}
        assert {("transformer", "blocks.0.norm"), ("transformer_2", "blocks.0.norm")} <= sites
        assert "transformer_2.blocks.[0-2].norm" in str(report)
    alone = rewriter.load(Stack(), tmp_path / "file", components="transformer_2")
    assert rewriter.report(alone).counts == COUNTS


def test_a_single_model_and_a_pipeline_are_paired_by_class_and_never_by_a_guess(tmp_path):
    def pipe():
        return SimpleNamespace(transformer=Stack(), transformer_2=Stack(), vae=Block())

    built = rewriter.optimize(pipe(), backend="eager", components="all")
    built.transformer_2(X), built.vae(X)
    for name, model in {"all": built, **vars(built)}.items():
        if name != "transformer":
            rewriter.save(model, tmp_path / name)
    assert optimized(rewriter.load(pipe(), tmp_path / "vae")) == ["vae"]
    assert rewriter.report(rewriter.load(Block(), tmp_path / "all")).counts == {"rms_norm": 1, "gelu_mlp": 1}
    for model, name in [(pipe(), "transformer_2"), (Stack(), "all")]:
        with pytest.raises(rewriter.RewriteError, match=r"transformer and transformer_2 .* name one in `components`"):
            rewriter.load(model, tmp_path / name)
    assert optimized(rewriter.load(pipe(), tmp_path / "transformer_2", components="transformer_2")) == ["transformer_2"]


def test_a_file_that_does_not_fit_one_component_changes_none(tmp_path):
    pipe = rewriter.optimize(pipeline("transformer", "transformer_2"), backend="eager")
    pipe.transformer(X)
    rewriter.save(pipe, tmp_path / "file")
    other = SimpleNamespace(transformer=Stack(), transformer_2=Stack(4))
    with pytest.raises(rewriter.RewriteError, match="does not fit transformer_2"):
        rewriter.load(other, tmp_path / "file")
    with pytest.raises(ValueError, match="not optimized"):
        rewriter.report(other)


def test_a_preview_takes_a_component():
    pipe = SimpleNamespace(unet=Stack(), vae=Block())
    assert rewriter.find_matches(pipe, (X,)).counts == COUNTS
    assert rewriter.find_matches(pipe, (X,), components="vae").counts == {"rms_norm": 1, "gelu_mlp": 1}


def test_a_modular_pipeline():
    pipe = diffusers.QwenImageAutoBlocks().init_pipeline()
    pipe.update_components(transformer=zoo.qwen.tiny())
    assert optimized(rewriter.optimize(pipe)) == ["transformer"]


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    ).eval()


@pytest.mark.parametrize(
    ("regions", "attentions"),
    [(["down_blocks.*.resnets"], 0), (["auto", "down_blocks.*.resnets.0"], 8)],
)
def test_a_unets_resnet_blocks_are_compiled_when_named(regions, attentions):
    model, spy, given = unet(), Spy(), (torch.randn(2, 4, 8, 8), 3, torch.randn(2, 5, 8))
    expected = model(*given).sample
    assert_close(rewriter.optimize(model, backend=spy, regions=regions, strict=True)(*given).sample, expected)
    report = rewriter.report(model)
    assert sum("aten.group_norm" in {str(x.target)[:15] for x in graph.graph.nodes} for graph in spy.graphs) == 2
    assert report.counts["attention"] == attentions
    assert ("not chosen" in {note.kind for note in report.untouched}) == (not attentions)


@pytest.mark.parametrize("regions", [Block, "Block", ["blocks"], ["blocks.[012]"]])
def test_ways_to_name_regions(regions):
    assert rewriter.find_matches(Stack(), (X,), regions=regions).counts == {"rms_norm": 3, "gelu_mlp": 3}


class Modulating(Stack):
    def __init__(self, one):
        super().__init__()
        self.final, self.one = nn.LayerNorm(16), one

    def forward(self, x):
        scale = F.rms_norm(x, [16])[:, :1]
        for block in self.blocks:
            x = block(x)
        return self.final(x) * (self.one + scale) + scale.cos()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("one", "ops"), [(1, ["modulated_norm", "rms_norm"]), (2, ["rms_norm"])])
def test_sites_in_the_roots_own_code_are_near_misses(one, ops, mode):
    plain = Modulating(one)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager")
    with mode():
        assert_close(model(X), plain(X))
    misses = rewriter.report(model).near_misses
    assert misses == rewriter.find_matches(plain, (X,)).near_misses and sorted(miss.op for miss in misses) == ops
    assert all("calls the blocks" in miss.reason and miss.source.startswith(__file__) for miss in misses)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


def test_a_report_runs_none_of_the_models_code():
    (model := Stack()).final = Counter()
    rewriter.optimize(model, backend="eager")(X)
    assert rewriter.report(model).counts and model.final.calls == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_first_call_that_fails_leaves_nothing_behind(error):
    def fail(*_):
        raise error

    model = rewriter.optimize(Modulating(1), backend="eager")
    with model.blocks[0].register_forward_pre_hook(fail), pytest.raises(error):
        model(X)
    assert not rewriter.report(model).near_misses and not torch._C._len_torch_dispatch_stack()
    model(X)
    assert len(rewriter.report(model).near_misses) == 2


def test_a_text_encoder_that_returns_its_hidden_states_has_no_graph_break():
    model, inputs = zoo.qwen_vl()
    expected = model.eval()(**inputs, output_hidden_states=True, use_cache=False).hidden_states
    rewriter.optimize(model, backend="eager", strict=True)
    for _ in range(2):
        assert_close(model(**inputs, output_hidden_states=True, use_cache=False).hidden_states, expected)
    assert rewriter.report(model).counts == zoo.DECODER
