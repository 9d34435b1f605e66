"""`rewriter build`. A proof starts a process, so only its own tests ask for one."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from test_commands import own_folder, run, write  # noqa: F401
from toys import Block, Stack

import rewriter
from rewriter.cache import bundle
from rewriter.cache.artifacts import stop_sharing

PIPE = """
import rewriter
class Pipe:
    def __init__(self):
        self.text_encoder, self.transformer, self.transformer_2 = Block(), Stack(2), Stack(2)
        self.spare = Block()
    def __call__(self, batch):
        x = self.text_encoder(torch.ones(batch, 3, 16))
        return self.transformer(x) + self.transformer_2(x)
pipe = Pipe()
"""
EXPERTS = ["transformer", "transformer_2"]


@pytest.fixture(autouse=True)
def only_the_file(monkeypatch):
    monkeypatch.setenv("REWRITER_CACHE_GRAPHS", "0")


def build(code, *arguments, status=0):
    result = run("build", write(code), "-o", "file", "--backend", "eager", *arguments, status=status)
    stop_sharing()
    return " ".join(result.output.split())


def saved():
    return list(bundle.read(Path("file")))


def served(*batches):
    pipe = SimpleNamespace(text_encoder=Block(), transformer=Stack(2), transformer_2=Stack(2))
    rewriter.load(pipe, "file", max_compiles=0, strict=True)
    for module in vars(pipe).values():
        for batch in batches:
            module(torch.randn(batch, 5, 16))
    return [x.name for x in rewriter.report(pipe).components if x.is_optimized]


def test_a_script_runs_to_its_end_and_a_new_process_proves_every_component():
    code = (
        PIPE + "pipe(1), pipe(2)\nimport os\nprint(os.getpid(), file=open('runs', 'a'), flush=True)\nraise SystemExit"
    )
    output = build(code)
    assert len(set(Path("runs").read_text().split())) == 2
    assert "compiled nothing: 14 calls of regions ran from the file." in output
    assert "Left out spare" in output
    assert served(1, 3) == saved() == [*EXPERTS, "text_encoder"]


@pytest.mark.slow
def test_a_file_that_does_not_serve_the_new_process_is_not_written():
    Path("file").write_bytes(old := (Path(__file__).parents[1] / "stored/4c9bf2d/int8.rw").read_bytes())
    output = build(PIPE + "import os\npipe(2 if os.path.exists('ran') else 1)\nopen('ran', 'w').close()", status=1)
    assert "transformer.blocks.0: " in output and "axis 0 of x was 1, and is 2 or more now" in output
    assert Path("file").read_bytes() == old and not list(Path().glob(".rewriter*"))


def test_another_kind_of_file_is_not_overwritten():
    torch.save({"weight": torch.ones(2)}, "file")
    assert "is not overwritten" in build(PIPE + "pipe(1)", status=2)
    assert torch.load("file").keys() == {"weight"}


@pytest.mark.slow
def test_a_new_process_that_fails_is_no_proof():
    output = build("open('once', 'x').close()\nBlock()(torch.ones(2, 16))", status=1)
    assert "FileExistsError" in output and not Path("file").exists()


@pytest.mark.parametrize("code", [PIPE + "pipe(1)", PIPE + "model, example_inputs = pipe, (torch.ones(1, 3, 16),)"])
def test_a_file_knows_its_component(code):
    build(code, "--module", "transformer_2", "--no-prove")
    assert served(1) == saved() == ["transformer_2"]
    with pytest.raises(ValueError, match="transformer_2"):
        rewriter.load(SimpleNamespace(transformer=Stack(2)), "file")


def test_the_script_s_own_choices_are_kept():
    build(PIPE + "rewriter.optimize(pipe, disable=['gelu_mlp'])\npipe(1)", "--no-prove")
    assert served(1) == saved() == EXPERTS
    assert rewriter.report(rewriter.load(Stack(2), "file", components="transformer")).counts == {"rms_norm": 3}


def test_only_the_denoisers_get_a_precision(monkeypatch):
    monkeypatch.setattr("rewriter.api.start", lambda session: given.append(session.shared.options.precision))
    given = []
    build(PIPE + "pipe(1)", "--precision", "int8", status=2)
    assert given == ["int8", "int8", None, None]


@pytest.mark.parametrize(
    "code",
    [
        "model(x)",
        "torch.nn.ReLU()(x), model(x)",
        "rewriter.optimize(model)(x)",
        "model(x[0]), rewriter.optimize(model)(x)",
        "compiled = torch.compile(model)\ncompiled(x[0]), compiled(x)",
        "with torch.enable_grad(): model(x)",
    ],
)
def test_a_model_that_is_one_region_gets_its_only_call(code):
    build(f"import rewriter\nmodel, x = Block(), torch.ones(2, 3, 16)\n{code}", "--no-prove")
    (model := rewriter.load(Block(), "file", max_compiles=0, strict=True))(torch.ones(2, 3, 16))
    assert rewriter.report(model).calls.optimized == 1


@pytest.mark.parametrize(
    ("code", "arguments", "message"),
    [
        ("Block()(torch.ones(2, 16))\n1 / 0", [], "model.py:4: ZeroDivisionError"),
        ("Block()(torch.ones(2, 16))\nraise SystemExit(3)", [], "it exited (3)"),
        ("torch.nn.ReLU()(torch.ones(2))", [], "pick one with --module"),
        (PIPE + "pipe(1)", ["--module", "unet"], "no module named 'unet'"),
        (PIPE + "try: pipe(1)\nexcept Exception: pass", ["--region", "nowhere"], "nowhere"),
        (PIPE + "rewriter.optimize(pipe)(1)\nrewriter.restore(pipe)", [], "`rewriter.restore`"),
        ("Block()(torch.ones(2, 16))", ["-o", "model.py"], "would overwrite"),
    ],
)
def test_a_failure_writes_nothing(code, arguments, message):
    assert message in build(code, *arguments, status=2)
    assert [x.name for x in Path().iterdir()] == ["model.py"] and Path("model.py").read_text().endswith(code)
    assert not torch.nn.modules.module._global_forward_pre_hooks
