"""What `load_model` makes of model files, scripts and diffusers folders."""

import json
import sys
from pathlib import Path
from unittest.mock import Mock

import census_models
import pytest
import qwen
import torch
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from toys import Block, Stack

import rewriter
from rewriter._torch import pytree
from rewriter.cli.sources import makers
from rewriter.cli.sources.call import TABLES
from rewriter.cli.sources.inputs import Deviation

HEAD = "import sys\nimport torch\nfrom toys import Block, Norm, Stack\n"  # a test's own code starts on line 4
ONE_BLOCK = {"gelu_mlp": 1, "rms_norm": 1}
OFFER = "model = Block()\nexample_inputs = (torch.ones(2, 16),)\n"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def load(code, name="", **options):
    Path("user.py").write_text(HEAD + code)
    return rewriter.load_model(f"user.py{name}", **options)


def counts(subject):
    with subject.autocast():
        return rewriter.find_matches(subject.model, subject.args, subject.kwargs).counts


@pytest.mark.parametrize(
    ("code", "name"),
    [
        (OFFER, ""),
        ("model = Block\ndef example_inputs(): return {'x': torch.ones(2, 16)}", ""),
        ("try:\n    model, example_inputs = Block(), [torch.ones(2, 16)]\nfinally: pass", ""),
        ("class Pipe: transformer = Block()\nmodel, example_inputs = Pipe(), (torch.ones(2, 16),)", ""),
        (OFFER + "if __name__ == '__main__': sys.exit('ran')", ""),
        (OFFER + "assert sys.argv == [__file__]", ""),
        (OFFER + "model = torch.compile(model)", ""),
        (OFFER + "net, model = model, None", ":net"),
        (OFFER + "def build(): return Block()", ":build"),
        ("def build(): return Block(), (torch.ones(2, 16),)", ":build"),
    ],
)
def test_a_model_file_offers_values_or_factories(code, name):
    subject = load(code, name)
    assert type(subject.model) is Block
    assert [x.shape for x in (*subject.args, *subject.kwargs.values())] == [(2, 16)]


@pytest.mark.parametrize(("neighbour", "names"), [("by_name", "model, example_inputs"), ("by_star", "*")])
def test_a_model_file_imports_its_neighbours(neighbour, names):
    Path("sub").mkdir()
    Path(f"sub/{neighbour}.py").write_text(HEAD + OFFER)
    Path("sub/model.py").write_text(f"from {neighbour} import {names}")
    assert type(rewriter.load_model(Path("sub/model.py")).model) is Block


@pytest.mark.parametrize("code", [OFFER, "Block()(torch.ones(2, 16))\n"], ids=["model file", "script"])
@pytest.mark.parametrize(
    ("first_line", "encoding", "newline"),
    [("", "utf-8-sig", "\n"), ("", "utf-8", "\r\n"), ("# -*- coding: latin-1 -*-\n", "latin-1", "\r\n")],
)
def test_a_file_is_read_as_python_reads_it(code, first_line, encoding, newline):
    path = Path("my models", "modèle 1.py")
    path.parent.mkdir()
    path.write_text(f"{first_line}assert 'é' == '\\xe9'\n{HEAD}{code}", encoding, newline=newline)
    assert type(rewriter.load_model(str(path)).model) is Block


ARGUMENTS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, required=True)
width = parser.parse_args().width
model, example_inputs = Norm(width), (torch.ones(2, width),)
"""
PIPELINE = """
class Pipe:
    def __init__(self): self.transformer, self.transformer_2 = Block(), Stack(1)
model, example_inputs = Pipe(), (torch.ones(2, 16),)
"""


def test_a_model_file_gets_its_arguments():
    assert load(ARGUMENTS, script_args=["--width", "8"]).args[0].shape == (2, 8)


@pytest.mark.parametrize(("module", "kind"), [(None, Block), ("transformer_2", Stack)])
def test_module_picks_a_component_of_a_model_file_s_pipeline(module, kind):
    assert type(load(PIPELINE, module=module).model) is kind


@pytest.mark.parametrize("code", [OFFER, "Block()(torch.ones(2, 16))\n"], ids=["model file", "script"])
@pytest.mark.parametrize("has_init", [True, False], ids=["regular", "namespace"])
@pytest.mark.parametrize("line", ["from ..parts import Block", "from project.parts import Block"])
@pytest.mark.parametrize("file", ["net.py", "project.py"])
def test_a_file_inside_a_package_imports_from_it(code, has_init, line, file, request):
    request.addfinalizer(lambda: [sys.modules.pop(x) for x in list(sys.modules) if x.split(".")[0] == "project"])
    Path("project/nets").mkdir(parents=True)
    for package in ["project", "project/nets"] if has_init else []:
        Path(package, "__init__.py").touch()
    Path("project/parts.py").write_text(HEAD)
    Path("project/nets", file).write_text(f"import torch\n{line}\n{code}")
    assert type(rewriter.load_model(Path("project/nets", file)).model) is Block


UNMATCHED = """
class Odd(Norm):
    def forward(self, x): return x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6) * self.weight
small, large, odd = torch.nn.ReLU(), torch.nn.Linear(16, 16), Odd(16)
x = small(large(small(torch.ones(2, 16))))
"""


@pytest.mark.parametrize(
    ("ending", "kind", "why"),
    [("odd(x)", "Odd", "has the most near misses"), ("sys.exit()", "Linear", "is the largest")],
)
def test_a_script_without_a_match_gives_its_best_candidate(ending, kind, why):
    subject = load(UNMATCHED + ending)
    assert type(subject.model).__name__ == kind and subject.origin.endswith(why)


SCRIPT = """
import os
from pathlib import Path
EPSILON = 1e-6
class Net(Norm):
    def forward(self, x, *, gain):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPSILON) * self.weight * gain.add_(1)
with open("runs", "a") as runs: runs.write("once")
torch.set_grad_enabled(True)
os.chdir("..")
if __name__ == "__main__":
    model, example_inputs = Net(16), torch.nn.Linear(4, 16)(torch.ones(int(sys.argv[2]), 4))
    try:
        model(example_inputs, gain=torch.ones(16))
    except Exception:
        pass
    Path(__file__).with_name("finished").touch()
"""


def test_a_script_runs_once_up_to_its_first_model_and_leaves_nothing_behind():
    def state():
        hooks = torch.nn.modules.module._global_forward_pre_hooks
        return list(sys.argv), sys.modules["__main__"], torch.is_grad_enabled(), Path.cwd(), len(hooks)

    before = state()
    subject = load(SCRIPT, script_args=["--batch", "5"])
    assert state() == before
    assert Path("runs").read_text() == "once" and not Path("finished").exists()
    assert subject.args[0].shape == (5, 16) and subject.kwargs["gain"].tolist() == [1] * 16
    assert subject.origin == "Took Net (model) from its call at user.py:17"
    assert counts(subject) == {"rms_norm": 1}


def test_a_script_that_swallows_everything_is_stopped_at_each_call():
    code = "for rows in (2, 3):\n    try: y = Block()(torch.ones(rows, 16))\n    except: pass\nprint(y)"
    assert load(code, module="Block").args[0].shape == (2, 16)


SEVERAL = """
class Pipe:
    def __init__(self): self.transformer = Stack(2)
    def __call__(self, x): return self.transformer(x)
def main():
    encoder, pipe = Norm(16), Pipe()
    pipe(encoder(torch.ones(2, 16)))
main()
"""


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        (None, "Stack"),
        ("encoder", "Norm"),
        ("Stack", "Stack"),
        ("transformer", "Stack"),
        ("pipe.transformer", "Stack"),
        ("blocks.1", "Block"),
    ],
)
def test_module_picks_among_several(module, kind):
    assert type(load(SEVERAL, module=module).model).__name__ == kind


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("p = Pipe(text_encoder=Norm(16), unet=Stack(1))\np.unet(p.text_encoder(x))", "Stack"),
        ("p = Pipe(controlnet=Block(), dit=Stack(1))\np.dit(p.controlnet(x))", "Stack"),
        ("p = Pipe(vae=Block(), transformer_2=torch.nn.ReLU())\np.transformer_2(p.vae.norm(x))", "ReLU"),
        ("encoder, transformer = Block(), Stack(1)\ntransformer(encoder(x))", "Stack"),
        ("p = Pipe(text_encoder=Block(), unet=None)\np.text_encoder(x)\nunet = Stack(1)\nunet(x)", "Stack"),
        ("unet = Block()\ntorch.nn.Sequential(unet)(x)", "Sequential"),
        ("p = Pipe(vae=Block(), unet=Stack(1))\np.vae(x)", "Block"),
        ("options = Pipe(unet=None)\nNorm(16)(x), Stack(1)(x)", "Norm"),
    ],
)
def test_a_pipeline_s_script_means_its_denoiser(code, kind):
    subject = load("from types import SimpleNamespace as Pipe\nx = torch.ones(2, 16)\n" + code)
    assert type(subject.model).__name__ == kind


@pytest.mark.parametrize(
    "code",
    [
        "import rewriter\nrewriter.optimize(model)(x)",
        "torch.compile(model)(x)",
        "model.compile()\nmodel(x)",
        "model.forward = torch.compile(model.forward)\nmodel(x)",
        "model.norm = torch.compile(model.norm)\nmodel(x)",
        "torch.compile(lambda x: model(x), fullgraph=True)(x)",
        "with torch.inference_mode(): Block()(x + 1)",
        "with torch.autocast('cpu', torch.bfloat16): model(x.bfloat16())",
        "from concurrent.futures import ThreadPoolExecutor\nThreadPoolExecutor().submit(model, x).result()",
    ],
)
def test_a_script_may_compile_or_set_modes(code):
    subject = load("model, x = Block(), torch.ones(2, 16)\n" + code)
    assert not torch.is_inference_mode_enabled() and not torch.is_autocast_enabled("cpu")
    assert counts(subject) == ONE_BLOCK


def test_a_script_s_autocast_comes_with_the_subject():
    subject = load("with torch.autocast('cpu', torch.bfloat16): Stack(1)(torch.ones(2, 16))", module="Stack")
    assert type(subject.model) is Stack
    with subject.autocast():
        assert subject.model(*subject.args).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("x = (", {}, r"user.py:4: SyntaxError: '\(' was never closed$"),
        ("\n\n\nnonlocal x", {}, "user.py:7: SyntaxError"),
        ("import no_such_package", {}, "user.py:4: ModuleNotFoundError: .*no_such_package"),
        ("model = Block()", {}, "user.py: it calls no torch.nn.Module.*example_inputs"),
        ("sys.exit('no checkpoint')", {}, "user.py:4: it exited .*no checkpoint"),
        ("sys.exit()", {}, r"user.py:4: it exited \(0\)"),
        (OFFER + "model = 'name'", {}, "`model` must be a torch.nn.Module .* not str"),
        (OFFER + "example_inputs = torch.ones(2)", {}, "must be a tuple .* not Tensor"),
        (OFFER + "def model():\n    return 1 / 0", {}, "user.py:7: ZeroDivisionError"),
        (OFFER, {"name": ":net"}, "defines no `net`"),
        (OFFER, {"size": "64x64"}, "a model file, which does not take --size"),
        (OFFER, {"dtype": "fp16", "batch": 0}, "a model file, which does not take --dtype or --batch"),
        (SEVERAL, {"frames": 5, "padded": True}, "a script, which does not take --frames or --padded"),
        (OFFER, {"module": "unet"}, "--module picks a pipeline's component, and `model` is a single model"),
        (PIPELINE, {"module": "unet"}, "unknown component 'unet'; choose from: transformer, transformer_2"),
        (ARGUMENTS, {}, r"user.py:\d+: it exited \(2\).*arguments go after `--`"),
        (SEVERAL, {"module": "unet"}, r"no module named 'unet'; it calls: Norm \(encoder\); Stack \(pipe.transformer"),
        ("Block().forward(torch.ones(2, 16))", {}, "calls Block.forward directly"),
    ],
)
def test_a_failure_names_the_file_the_line_and_the_cause(code, options, message):
    with pytest.raises(rewriter.RewriteError, match=message):
        load(code, **options)


@pytest.mark.parametrize("source", ["modle.py", "modle.py:net", "models/modle.py", "./a/b", "folder", "here/typo"])
def test_a_mistyped_path_does_not_go_to_the_hub(source, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it asked the Hub"))
    Path("here").mkdir()
    with pytest.raises(rewriter.RewriteError, match="this file or folder does not exist"):
        rewriter.load_model(source)


HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16}
QWEN = {"_class_name": "QwenImageTransformer2DModel", "axes_dims_rope": [4, 6, 6], **HEADS}
FLUX = {"_class_name": "FluxTransformer2DModel", "axes_dims_rope": [4, 6, 6], "num_single_layers": 1, **HEADS}
WAN = {"_class_name": "WanTransformer3DModel", **HEADS}
WANS_OWN = {"_class_name": "WanModel", "_diffusers_version": "0.30.0", "dim": 32, "in_dim": 16, "num_heads": 2}
EASY_ANIMATE = {"_class_name": "EasyAnimateTransformer3DModel", "out_channels": 16, "patch_size": 2, **HEADS}
Z_IMAGE = {"_class_name": "ZImageTransformer2DModel", "n_layers": 1, "n_refiner_layers": 1}
SDXL = {
    "_class_name": "UNet2DConditionModel",
    "block_out_channels": [32, 64],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "attention_head_dim": [2, 4],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "upcast_attention": None,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def folder(config, inside="transformer"):
    Path("pipe", inside).mkdir(parents=True)
    content = config if isinstance(config, bytes) else json.dumps(config).encode()
    Path("pipe", inside, "config.json").write_bytes(content)
    Path("pipe", inside, "diffusion_pytorch_model.safetensors").write_text("not weights")
    return "pipe"


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (QWEN, (1, 4096, 64)),
        (QWEN | qwen.VARIANTS["edit"], (1, 2 * 4096, 64)),
        (QWEN | qwen.VARIANTS["layered"], (1, 6 * 4096, 64)),
        (FLUX, (1, 4096, 64)),
        (FLUX | {"guidance_embeds": True}, (1, 4096, 64)),
        (WAN, (1, 16, 21, 128, 128)),
        (WAN | {"in_channels": 48, "out_channels": 48}, (1, 48, 21, 64, 64)),
        (WAN | {"image_dim": 8, "added_kv_proj_dim": 32}, (1, 16, 21, 128, 128)),
        (WAN | {"image_dim": 8, "added_kv_proj_dim": 32, "pos_embed_seq_len": 514}, (1, 16, 21, 128, 128)),
        (Z_IMAGE, (16, 1, 128, 128)),
        (SDXL, (1, 4, 128, 128)),
    ],
)
def test_a_diffusers_folder_gets_inputs_that_its_model_takes(config, shape):
    subject = rewriter.load_model(folder(config))
    assert {(x.device.type, x.dtype) for x in subject.model.parameters()} == {("meta", torch.bfloat16)}
    [output] = pytree.tree_leaves(subject.model(**subject.kwargs))
    assert output.shape == shape


@pytest.mark.parametrize(
    ("channels", "further"), [(16, {}), (33, {"inpaint_latents": 17}), (48, {"control_latents": 32})]
)
def test_easyanimate_gets_further_channels_as_its_pipelines_give_them(channels, further):
    subject = rewriter.load_model(folder(EASY_ANIMATE | {"in_channels": channels}), size="128x128", frames=5)
    assert {name: x.shape[1] for name, x in subject.kwargs.items() if x.ndim == 5} == {"hidden_states": 16, **further}
    assert subject.model(**subject.kwargs).sample.shape == (1, 16, 2, 16, 16)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (WANS_OWN, "in Wan's own format.* -Diffusers"),
        ({"_class_name": "WanModel"}, "in Wan's own format"),
        (WANS_OWN | {"_class_name": "VaceWanModel", "_diffusers_version": "9.0.0"}, "in Wan's own format"),
        (WANS_OWN | {"_class_name": "WanTransformer3DModel"}, "in Wan's own format"),
        ({"_class_name": "OwnDiT", "_diffusers_version": "0.9.0.dev0"}, "likely in the model's own code"),
    ],
)
def test_a_config_of_the_model_s_own_code_gets_no_advice_to_upgrade(config, cause):
    with pytest.raises(rewriter.RewriteError, match=cause) as caught:
        rewriter.load_model(folder(config, inside=""))
    assert "upgrade" not in str(caught.value) and "give a script" in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quantization_config (bitsandbytes) is not applied"),
        ({"load_in_4bit": True}, "quantization_config is not applied"),
        ("nf4", "quantization_config is not applied"),
        (None, ""),
    ],
)
def test_a_quantization_config_is_said_to_be_left_out(settings, words):
    subject = rewriter.load_model(folder(FLUX | {"quantization_config": settings}))
    assert words in subject.origin and ("quantiz" in subject.origin) == bool(subject.assumptions) == bool(words)


@pytest.mark.parametrize("source", ["pipe", "pipe/config.json"])
def test_a_model_s_own_folder_and_a_size(source):
    folder(QWEN, inside="")
    assert rewriter.load_model(source, size="512x256").kwargs["img_shapes"] == [[(1, 16, 32)]]


def test_dtype_batch_and_frames():
    subject = rewriter.load_model(folder(WAN), size="64x32", dtype="fp16", batch=3, frames=9)
    latents = subject.kwargs["hidden_states"]
    assert latents.shape == (3, 16, 3, 4, 8)
    assert {x.dtype for x in (latents, *subject.model.parameters())} == {torch.float16}
    assert subject.origin.startswith("Built WanTransformer3DModel without weights")
    assert subject.origin.endswith("64x32, 9 frames, a batch of 3 in float16")


@pytest.mark.parametrize(("config", "mask"), [(QWEN, "encoder_hidden_states_mask"), (SDXL, "encoder_attention_mask")])
def test_only_a_padded_prompt_has_a_mask(config, mask):
    assert mask not in rewriter.load_model(folder(config)).kwargs
    inputs = rewriter.load_model("pipe", padded=True, batch=2).kwargs
    assert inputs[mask].shape == inputs["encoder_hidden_states"].shape[:2]


def test_module_picks_a_folder_s_component_and_the_origin_names_the_others():
    folder(WAN | {"in_channels": 36}, "transformer_2")
    folder({"_class_name": "AutoencoderKLWan"}, "vae")
    assert rewriter.load_model("pipe").model.config.in_channels == 36
    first = rewriter.load_model(folder(WAN))
    assert first.model.config.in_channels == 16 and first.origin.endswith("--module also takes transformer_2")
    second = rewriter.load_model("pipe", module="transformer_2")
    assert second.model.config.in_channels == 36 and second.origin.endswith("--module also takes transformer")


@pytest.mark.parametrize(("inside", "module"), [("transformer", None), ("unet", None), ("", None), ("prior", "prior")])
def test_a_hub_id_fetches_only_configs(inside, module, monkeypatch):
    def download(repository, allow_patterns):
        assert repository == "owner/FLUX.1-dev" and {Path(name).name for name in allow_patterns} == {"config.json"}
        assert Path(inside, "config.json").as_posix() in allow_patterns
        return folder(FLUX, inside)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert type(rewriter.load_model("owner/FLUX.1-dev", module=module).model).__name__ == "FluxTransformer2DModel"


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (LocalEntryNotFoundError("offline"), "the Hub cannot be reached"),
        (GatedRepoError("gated", response=Mock(status_code=403, headers={})), "the Hub answers 403 .*hf auth login"),
    ],
)
def test_a_hub_id_that_cannot_be_fetched_says_why(error, cause, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(rewriter.RewriteError, match=f"^owner/name: this folder does not exist, .*{cause}"):
        rewriter.load_model("owner/name")


@pytest.mark.parametrize(
    ("config", "inside", "options", "message"),
    [
        ({"_class_name": "AutoencoderKL"}, "", {}, "AutoencoderKL cannot be previewed .*; write a model file"),
        ({"_class_name": "Lumina2Transformer2DModel"}, "", {}, "reads the values .*; write a model file"),
        ({"_class_name": "NextYearsModel"}, "", {}, "has no NextYearsModel; upgrade it"),
        ({"_class_name": "NextYearsModel", "_diffusers_version": "0.100.0"}, "", {}, "upgrade it"),
        (QWEN, "vae", {}, "no config.json, either of its own or in transformer/, unet/"),
        (QWEN, "unet", {"module": "transformer"}, "no transformer/config.json; --module takes unet"),
        (QWEN, "", {"size": "1024"}, "--size takes WIDTHxHEIGHT"),
        (QWEN, "", {"size": "0x0"}, "--size takes WIDTHxHEIGHT"),
        (QWEN, "", {"dtype": "int8"}, "--dtype takes bf16, fp16, fp32"),
        (QWEN, "", {"batch": 0}, "--batch takes a whole number, 1 or more"),
        (QWEN, "", {"frames": 5}, "makes pictures, so it does not take --frames"),
        (WAN, "", {"padded": True}, "takes no padding mask"),
        (Z_IMAGE, "", {"padded": True}, "--padded needs --batch 2"),
    ],
)
def test_a_folder_that_cannot_be_built_says_why(config, inside, options, message):
    with pytest.raises(rewriter.RewriteError, match=f"^pipe: .*{message}"):
        rewriter.load_model(folder(config, inside), **options)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "is a Git LFS pointer"),
        (b'{"num_layers": 1,', "is not valid JSON: .*line 1"),
        (b"\x80\x81\x82\x83", "is not valid JSON"),
        ([], "must hold a JSON object"),
        ({}, "has no `_class_name`"),
        ({"_class_name": ["a"]}, "`_class_name` must be a string"),
        (FLUX | {"num_layers": "1"}, '`num_layers` must be a whole number, not "1"'),
        (FLUX | {"num_layers": 1.5}, "`num_layers` must be a whole number, not 1.5"),
        (FLUX | {"num_layers": None}, "`num_layers` must be a whole number, not null"),
        (FLUX | {"guidance_embeds": "false"}, "`guidance_embeds` must be true or false"),
        (FLUX | {"axes_dims_rope": 16}, "`axes_dims_rope` must be a list, not 16"),
        (FLUX | {"axes_dims_rope": ["4", 6, 6]}, "`axes_dims_rope` must be a list of numbers"),
    ],
)
def test_a_broken_config_is_named_with_the_cause(config, cause):
    with pytest.raises(rewriter.RewriteError, match=f"^pipe: .*transformer/config.json.* {cause}.*$"):
        rewriter.load_model(folder(config))


def test_a_config_may_have_a_byte_order_mark_and_windows_line_ends():
    content = json.dumps(FLUX, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert rewriter.load_model(folder(content)).model.config.num_layers == 1


def test_the_tables_name_only_classes_keys_and_makers_that_exist():
    refused = [name for refusal in TABLES["refusals"] for name in refusal["classes"]]
    named = {*TABLES["classes"], *TABLES["not_denoisers"], *refused}
    assert named - census_models.exported_classes().keys() == {"UNet2DConditionModel"}
    tables = [TABLES["inputs"], *(Deviation(**entry).inputs for entry in TABLES["classes"].values())]
    recipes = [recipe for table in tables for recipe in table.values() if recipe]
    assert {key for recipe in recipes for key in recipe} <= TABLES["about"]["a recipe"].keys()
    assert {recipe["maker"] for recipe in recipes if "maker" in recipe} <= vars(makers).keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", census_models.ENTRIES)
def test_every_transformer_class_runs_without_weights_or_is_refused(name):
    try:
        subject = rewriter.load_model(folder({"_class_name": name, **census_models.tiny_config(name)}), size="256x256")
    except rewriter.RewriteError as error:
        assert "cannot be previewed from a config" in str(error)
    else:
        assert pytree.tree_leaves(subject.model(**subject.kwargs))[0].is_meta


def test_without_diffusers_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(rewriter.RewriteError, match="pip install diffusers"):
        rewriter.load_model(folder(QWEN))
