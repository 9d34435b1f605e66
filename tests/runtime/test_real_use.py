"""What makes people take torch.compile back out of a pipeline: adapters, offload, hooks and threads."""

import copy
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import peft
import pytest
import qwen
import torch
from accelerate import cpu_offload
from helpers import Function, Spy, assert_matches, assert_within_policy, error
from PIL import Image
from toys import COUNTS, Block, Stack

import rewriter


def twins(model, backend="eager"):
    return rewriter.optimize(copy.deepcopy(model), backend=backend, strict=True), model


def lora(seed):
    torch.manual_seed(seed)
    return peft.LoraConfig(r=2, target_modules=["to_q", "net.0.proj", "net.2"], init_lora_weights=False)


def test_lora_is_never_stale():
    spy, inputs = Spy(), qwen.inputs()
    models = twins(qwen.tiny(), spy)

    def after(change, **more):
        for model in models:
            change(model)
        assert_within_policy(*(model(**inputs, **more) for model in models))
        return len(spy.graphs)

    def swap_weights(model):
        torch.manual_seed(1)
        for name, weight in model.named_parameters():
            if "lora" in name:
                weight.data = torch.randn_like(weight)

    after(lambda model: None)
    adapted = after(lambda model: model.add_adapter(lora(0)))
    assert after(swap_weights) == adapted
    assert [site.op for site in rewriter.report(models[0]).matches].count("gelu_mlp") >= 4
    assert not rewriter.report(models[0]).near_misses
    after(lambda model: None, attention_kwargs={"scale": 0.5})
    after(lambda model: model.disable_adapters())
    after(lambda model: (model.enable_adapters(), model.fuse_lora()))
    after(lambda model: model.unfuse_lora())
    after(lambda model: model.unload_lora())
    assert rewriter.report(models[0]).counts == qwen.counts()


def test_a_hot_swap_of_equal_rank_compiles_nothing(tmp_path):
    spy, inputs = Spy(), qwen.inputs()
    models, compiles = twins(qwen.tiny(blocks=1), spy), []
    for seed in range(2):
        donor = qwen.tiny(blocks=1)
        donor.add_adapter(lora(seed))
        donor.save_lora_adapter(tmp_path, weight_name=f"{seed}.safetensors")
        for model in models:
            model.load_lora_adapter(tmp_path / f"{seed}.safetensors", None, hotswap=seed > 0, adapter_name="style")
        assert_within_policy(*(model(**inputs) for model in models))
        compiles.append(len(spy.graphs))
    assert compiles[0] == compiles[1]


@pytest.mark.parametrize("edit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_pipeline_makes_the_same_image(edit, monkeypatch):
    # The edit pipeline scales any picture to a megapixel, which would be 65,536 tokens with this small VAE.
    monkeypatch.setattr(f"{diffusers.QwenImageEditPipeline.__module__}.calculate_dimensions", lambda *_: (16, 16, None))
    pipe = qwen.pipeline(edit)
    prompts = {
        "prompt_embeds": torch.randn(2, 9, 32),
        "prompt_embeds_mask": (torch.arange(9) < torch.tensor([[4], [9]])).long(),
        "negative_prompt_embeds": torch.randn(2, 5, 32),
        "negative_prompt_embeds_mask": torch.ones(2, 5).long(),
    }
    if edit:
        prompts["image"] = Image.effect_noise((32, 32), 50).convert("RGB")

    def image():
        generator = torch.Generator().manual_seed(0)
        return pipe(
            **prompts,
            true_cfg_scale=4,
            height=16,
            width=24,
            num_inference_steps=20,
            generator=generator,
            output_type="pt",
        ).images

    expected = image()
    rewriter.optimize(pipe, backend="eager", strict=True)
    pipe.enable_model_cpu_offload(device="cpu")  # its hooks are put back after every call
    assert all(error(image(), expected) < 1e-4 for _ in range(2))
    assert rewriter.report(pipe).counts == qwen.counts()


@pytest.mark.slow
def test_the_pipeline_example_on_a_saved_pipeline(tmp_path):
    pipe = qwen.with_text_encoder(qwen.pipeline())
    pipe.save_pretrained(tmp_path / "small pipeline")
    example = Path(__file__).parents[2] / "examples" / "qwen_image_pipeline.py"
    command = [
        sys.executable,
        example,
        "small pipeline",
        "--size",
        "32",
        "--steps",
        "4",
        "--precision",
        "int8",
        "--max-error",
        "0.05",
    ]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True, text=True).stdout
    assert "8 rope" in printed
    assert "in int8" in printed and float(printed.split()[-2]) > 30  # the PSNR
    assert Image.open(tmp_path / "after.png").size == (32, 32)


def group_offload(level):
    cpu = torch.device("cpu")
    return lambda model: diffusers.hooks.apply_group_offloading(
        model, cpu, cpu, offload_type=level, num_blocks_per_group=1
    )


HOOKS = {
    "blocks": group_offload("block_level"),
    "leaves": group_offload("leaf_level"),
    "sequential": lambda model: cpu_offload(model, torch.device("cpu")),
    "fp8": lambda model: diffusers.hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32),
}


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
@pytest.mark.parametrize("hook_first", [True, False])
@pytest.mark.parametrize("name", HOOKS)
def test_offload_and_casting(name, hook_first):
    reference, x = Stack(), torch.randn(2, 5, 16)
    model = copy.deepcopy(reference)
    steps = [HOOKS[name], lambda model: rewriter.optimize(model, backend="eager")]
    for apply in steps if hook_first else steps[::-1]:
        apply(model)
    HOOKS[name](reference)
    for _ in range(3):
        assert_within_policy(model(x), reference(x))
    report = rewriter.report(model)
    if name == "blocks":
        assert (report.counts, report.fallbacks) == (COUNTS, [])
    else:  # a hook inside the block breaks its graph
        assert report.counts == COUNTS or {note.module for note in report.fallbacks} >= {"blocks.0", "blocks.2"}
    assert torch.equal(rewriter.restore(model)(x), reference(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["leaves", "sequential", "fp8"])
def test_hooks_inside_qwen_images_blocks_cost_only_the_mlps(name):
    model, inputs = qwen.tiny(), qwen.inputs()
    HOOKS[name](model)
    expected = model(**inputs)
    rewriter.optimize(model, backend="eager")
    with pytest.warns(rewriter.RewriteWarning, match="no rewrite spans the break"):
        assert_within_policy(model(**inputs), expected)
    assert_within_policy(model(**inputs), expected)
    assert rewriter.report(model).counts == {op: count for op, count in qwen.counts().items() if op != "gelu_mlp"}
    assert [miss.op for miss in rewriter.report(model).near_misses] == ["gelu_mlp"] * qwen.counts()["gelu_mlp"]


def test_a_step_cache_controlnet_residuals_and_another_attention_backend():
    models = twins(qwen.tiny(blocks=3))
    for model in models:
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))
    for step in range(3):
        inputs = qwen.inputs() | {"controlnet_block_samples": [torch.randn(2, 24, 32) * 0.01]}
        outputs = []
        for model in models:
            if step == 2:
                model.disable_cache()
                model.set_attention_backend("_native_math")
            with model.cache_context("cond"):
                outputs.append(model(**inputs))
        assert_within_policy(*outputs)
    models[0].reset_attention_backend()
    assert rewriter.report(models[0]).counts["rms_norm"] == qwen.counts(3)["rms_norm"]


def test_optimizing_twice_and_saving(tmp_path):
    model, inputs = qwen.tiny(), qwen.inputs()
    expected = model(**inputs)
    rewriter.optimize(rewriter.optimize(model)).save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(**inputs)[0], expected[0])
    assert torch.equal(rewriter.restore(model)(**inputs)[0], expected[0])


def test_another_dtype_costs_one_compile():
    spy, x = Spy(), torch.randn(2, 5, 16)
    models = twins(Block(), spy)
    for dtype in (torch.float32, torch.float64, torch.float32):
        assert_within_policy(*(model.to(dtype)(x.to(dtype)) for model in models))
    assert len(spy.graphs) == 2


def test_another_device_costs_one_compile():
    spy, x = Spy(), torch.randn(2, 5, 16)
    model, reference = twins(Block(), spy)
    assert model.to("meta")(x.to("meta")).is_meta
    model.load_state_dict(reference.state_dict(), assign=True)
    assert_within_policy(model(x), reference(x))
    assert len(spy.graphs) == 2


def test_a_default_device_breaks_no_graph():
    def heads(x):
        return torch.rms_norm(x.unflatten(-1, sizes=(2, 8)), [8]) + torch.ones(8)

    with torch.device("cpu"):
        assert_matches("rms_norm", heads, torch.randn(3, 16))
    with torch.device("meta"):
        assert rewriter.optimize(Function(heads), backend="eager", strict=True)(torch.randn(3, 16)).is_meta


def test_many_models_do_not_use_up_the_recompile_limit():
    for width in range(2, 14):
        model = rewriter.optimize(Block(width), backend="eager", strict=True)
        model(torch.randn(2, width))
        assert rewriter.report(model).counts == {"rms_norm": 1, "gelu_mlp": 1}


def test_torch_compile_on_top():
    (model, reference), x = twins(Stack()), torch.randn(2, 5, 16)
    with pytest.warns(rewriter.RewriteWarning, match="torch.compile was applied on top"):
        assert_within_policy(torch.compile(model, backend="eager", fullgraph=True)(x), reference(x))


class Breaking(Block):
    def forward(self, x):
        x = super().forward(x)
        return self.between(x if x.sum() > 0 else -x)

    def between(self, x):
        return x


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_torch_compile_on_top_of_blocks_that_break():
    reference, x = Stack(2, Breaking), torch.randn(2, 5, 16)
    model = rewriter.optimize(copy.deepcopy(reference), backend="eager")
    assert_within_policy(torch.compile(model, backend="eager")(x), reference(x))


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_threads_that_wait_for_each_other_inside_a_block():
    barrier, reference, x = threading.Barrier(2, timeout=120), Breaking(), torch.randn(2, 5, 16)
    model = rewriter.optimize(copy.deepcopy(reference), backend="eager")
    model.between = torch.compiler.disable(lambda x: (barrier.wait(), x)[1])
    with ThreadPoolExecutor(2) as pool:
        assert_within_policy(list(pool.map(torch.no_grad()(model), [x, x])), [reference(x)] * 2)


def test_resetting_torch_compile_uses_up_no_limit():
    (model, reference), x = twins(Function(lambda x: torch.rms_norm(x, [16]))), torch.randn(2, 16)
    for _ in range(18):
        torch.compiler.reset()
        assert_within_policy(model(x), reference(x))


def test_two_threads():
    model, reference = twins(Stack(), "aot_eager")

    @torch.no_grad()
    def call(seed):
        x = torch.randn(1 + seed % 2, 2 + seed, 16)
        assert_within_policy(model(x), reference(x))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, range(40)))
    assert rewriter.report(model).counts == COUNTS


def test_ctrl_c_during_the_first_call():
    interrupts = [KeyboardInterrupt()]

    def backend(graph, example_inputs):
        if interrupts:
            raise interrupts.pop()
        return graph.forward

    (model, reference), x = twins(Stack(), backend), torch.randn(2, 5, 16)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert_within_policy(model(x), reference(x))
    assert rewriter.report(model).counts == COUNTS


def test_a_restored_model_can_be_freed():
    model = rewriter.optimize(Stack(), backend="aot_eager")
    model(torch.randn(2, 5, 16))
    weight = weakref.ref(rewriter.restore(model).blocks[0].norm.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.slow
def test_quantized_linears():
    quantization = pytest.importorskip("torchao.quantization")
    model, x = Stack(width=128), torch.randn(2, 5, 128)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    expected = model(x)
    assert_within_policy(rewriter.optimize(model, strict=True)(x), expected)
    for linear in (model.blocks[1].mlp[0], model.blocks[2].mlp[2]):
        linear.weight.scale.mul_(2)
    assert_within_policy(model(x), rewriter.restore(copy.deepcopy(model))(x))
    assert rewriter.report(model).counts == COUNTS


def test_the_vae_compiles_nothing_for_a_new_size_or_for_tiles():
    plain = qwen.pipeline().vae
    vae, compiles = rewriter.optimize(copy.deepcopy(plain), backend="eager", strict=True), []
    for size, is_tiled in [((6, 6), False), ((4, 10), False), ((14, 11), True)]:
        for each in (plain, vae) if is_tiled else ():
            each.enable_tiling(16, 16, 12, 12)
        latents = torch.randn(1, 4, 1, *size)
        assert error(vae.decode(latents).sample, plain.decode(latents).sample) < 1e-5
        compiles.append(len(rewriter.report(vae).compiles))
    report = rewriter.report(vae)
    norms = sum(type(x).__name__ == "QwenImageRMS_norm" for x in plain.decoder.modules())
    assert (report.counts, compiles) == ({"channel_rms_norm": norms, "attention": 1}, compiles[:1] * 3)
