"""The commands as a user runs them. Only what depends on real descriptors starts a process."""

import gc
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import pytest
import qwen
from typer.testing import CliRunner

from rewriter.cli import app

TESTS = Path(__file__).parents[1]
COMMAND = [sys.executable, "-c", "from rewriter.cli import app; app()"]
HEAD = "import torch\nfrom toys import Block, Norm, Stack\n"  # a test's own code starts on line 3
OFFER = "model = Block()\nexample_inputs = (torch.ones(2, 16),)\n"
COUNTS = {"gelu_mlp": 1, "rms_norm": 1}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)


def write(code=OFFER):
    Path("model.py").write_text(HEAD + code)
    return "model.py"


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def matches(*arguments):
    return json.loads(run("show-matches", "--json", *arguments).stdout)


def test_the_full_qwen_image():
    report = matches(TESTS.parent / "examples" / "qwen_image_full.py")
    assert report["counts"] == qwen.counts(blocks=60)
    assert report["near_misses"] == []


def test_a_diffusers_folder_for_a_chip_whose_packages_are_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    qwen.tiny(blocks=1, head_size=128).save_config("pipe/transformer")
    report = matches("pipe", "--size", "256x256", "--platform", "ascend", "--chip", "duo")
    assert (report["platform"], report["counts"]) == ("ascend", qwen.counts(blocks=1))
    norms = [site for site in report["matches"] if site["op"] == "rms_norm"]
    assert all(site["declined"]["npu_rms_norm"] for site in norms)  # this chip has no bf16


def test_the_json_tells_of_a_quantization_config():
    qwen.tiny(blocks=1).save_config("pipe")
    config = json.loads((file := Path("pipe/config.json")).read_text())
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "torchao"}}))
    [assumption] = matches("pipe", "--size", "64x64")["assumptions"]
    assert "quantization_config (torchao) is not applied" in assumption


def test_dtype_batch_and_padding_reach_the_model():
    qwen.tiny(blocks=1).save_config("pipe/transformer_2")
    options = ["--module", "transformer_2", "--size", "64x64", "--dtype", "float16", "--batch", "2", "--padded"]
    assert "64x64, a batch of 2, a padded prompt in float16" in run("show-matches", "pipe", *options).stdout


@pytest.mark.parametrize("command", [["show-matches"], ["verify"], ["export", "-o", "graph.py"]])
def test_a_model_file_takes_no_sizes(command):
    result = run(*command, write(), "--dtype", "fp16", "--batch", "2", "--frames", "5", "--padded", status=2)
    assert "does not take --dtype or --batch or --frames or --padded" in result.stderr


def test_region_chooses_what_is_compiled():
    file = write(OFFER + "model = Stack(3)")
    report = matches(file, "--region", "blocks.0", "--region", "blocks.2.norm")
    assert report["counts"] == {"gelu_mlp": 1, "rms_norm": 2}


@pytest.mark.parametrize("command", [["verify"], ["profile"], ["export", "-o", "graph.py"], ["build", "-o", "built"]])
def test_a_region_that_names_nothing_is_an_error(command):
    assert "nowhere" in run(*command, write(), "--region", "nowhere", status=2).stderr


def test_kernel_and_disable():
    def kernels(*options):
        return {site["op"]: site["kernel"] for site in matches(write(), "--platform", "ascend", *options)["matches"]}

    assert kernels()["rms_norm"] != "plain"
    assert kernels("--kernel", "rms_norm=plain", "--disable", "gelu_mlp") == {"rms_norm": "plain"}


OWN_RULE = """
from rewriter import ops
from rewriter.extend import Operand, Rule, aten, call
class TanhGate(Rule):
    op, pattern = ops.swiglu, call(aten.tanh.default, Operand("gate")) * Operand("up")
    def result(self, m): return ops.swiglu(m.gate, m.up, "silu")
class Net(torch.nn.Module):
    def forward(self, gate, up): return gate.tanh() * up
model, example_inputs, rules = Net(), (torch.ones(2, 4), torch.ones(2, 4)), [TanhGate]
"""


def test_a_model_file_brings_its_own_rules():
    assert matches(write(OWN_RULE))["counts"] == {"swiglu": 1}


OWN_PASS = """
from pathlib import Path
from rewriter.extend import Pass, Stage
def leave_a_mark(unit):
    "Shows that it ran."
    Path("mark").touch()
passes = [Pass("mark", Stage.RECOGNIZE, leave_a_mark)]
"""


@pytest.mark.parametrize(
    "command",
    [
        ["show-matches"],
        ["verify"],
        ["export", "-o", "graph.py"],
        ["profile", "--rounds", "1"],
        ["build", "-o", "built", "--no-prove"],
    ],
)
def test_a_model_file_brings_its_own_passes(command):
    run(*command, write(OFFER + OWN_PASS), "--backend", "eager")
    assert Path("mark").exists()


def test_a_model_file_may_count_something_in_passes():
    assert matches(write(OFFER + "passes = 3"))["counts"] == COUNTS


def listed(*arguments):
    return json.loads(run("passes", "--json", *arguments).stdout)


def names(listing):
    return [step["name"] for step in listing["passes"]]


@pytest.mark.parametrize("platform", ["cpu", "ascend"])
def test_passes_lists_by_stage_without_a_source_or_the_vendor_s_packages(platform, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    listing = listed("--platform", platform)
    assert (listing["version"], listing["platform"]) == (1, platform)
    stages = [stage for stage, _ in groupby(step["stage"] for step in listing["passes"])]
    assert stages == ["normalize", "recognize", "fuse", "lower"]
    assert all(step["summary"] and "\n" not in step["summary"] for step in listing["passes"])
    text = run("passes", "--platform", platform).stdout
    assert re.search(".*".join(rf"^ +{name}\b" for name in names(listing)), text, re.DOTALL | re.MULTILINE)
    assert set(stages) <= set(text.splitlines())


def test_passes_adds_a_model_file_s_own_at_the_end_of_their_stage():
    listing = listed(write(OFFER + OWN_PASS))
    last = [step for step in listing["passes"] if step["stage"] == "recognize"][-1]
    assert last == {"stage": "recognize", "name": "mark", "summary": "Shows that it ran."}
    assert listing["platform"] == "cpu" and not Path("mark").exists()


def test_passes_leaves_out_what_is_disabled():
    file = write(OFFER + OWN_PASS)
    assert names(listed(file, "--disable", "mark")) == names(listed("--platform", "cpu"))


@pytest.mark.parametrize(
    ("option", "message"), [("--platform=abacus", "choose from"), ("--size=64x64", "need a SOURCE")]
)
def test_passes_refuses_a_wrong_option(option, message):
    assert message in run("passes", option, status=2).stderr


def test_a_script_without_a_match_shows_its_near_misses():
    code = "class Odd(Norm):\n    def forward(self, x): return x * (x.pow(2).mean(0, keepdim=True) + 1e-6).rsqrt()\n"
    report = matches(write(code + "Odd(16)(torch.ones(2, 16))"))
    assert report["counts"] == {} and [miss["op"] for miss in report["near_misses"]] == ["rms_norm"]


def test_wrong_inputs_name_the_line_that_they_fail_on():
    result = run("show-matches", write(OFFER + "example_inputs = (torch.ones(2, 5),)"), status=2)
    assert re.fullmatch(r"rewriter: model.py: RuntimeError: .*size.* \(in forward, at toys.py:\d+\)\n", result.stderr)


def test_a_script_gets_its_arguments_and_the_choice_is_shown():
    code = "import sys\nassert sys.argv[1:] == ['--json', '3']\nnet = Block()\nnet(torch.ones(2, 16))"
    result = run("show-matches", write(code), "--module", "net", "--", "--json", "3")
    assert result.stdout.startswith("Took Block (net) from its call at model.py:6\n")


NEAR_MISS = """
class Odd(Norm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6) * self.weight
model, example_inputs = Stack(3), (torch.ones(2, 16),)
model.blocks[1].norm = Odd(16)
"""


def test_a_near_miss_in_one_block_is_shown_with_its_module_and_line():
    [row] = [line for line in run("show-matches", write(NEAR_MISS)).stdout.splitlines() if "model.py:6" in line]
    assert row.split()[:2] == ["rms_norm", "1"] and row.endswith("blocks.1.norm")


@pytest.mark.parametrize(("encoding", "then", "status"), [("utf-8", 1, 0), ("utf-8-sig", 2, 1), ("utf-16", 2, 1)])
def test_expect_fails_when_a_count_fell(encoding, then, status):
    Path("report.json").write_text(json.dumps({"counts": {"rms_norm": then}}), encoding)
    result = run("show-matches", write(), "--json", "--expect", "report.json", status=status)
    assert json.loads(result.stdout)["counts"] == COUNTS
    assert result.stderr == ("rewriter: rms_norm fell from 2 to 1 sites\n" if status else "")


@pytest.mark.parametrize("text", ["", "{", "[]", '{"counts": {"rope": "many"}}'])
def test_a_malformed_report_is_named(text):
    Path("report.json").write_text(text)
    assert run("show-matches", write(), "--expect", "report.json", status=2).stderr.startswith("rewriter: report.json:")


@pytest.mark.parametrize("command", [["show-matches", "--json"], ["export", "-o", "out.json"], ["verify"]])
@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "model.py: this file or folder does not exist"),
        ("def f(:", "model.py:3: SyntaxError"),
        ("raise SystemExit(3)", "model.py:3: it exited (3)"),
        (OFFER + "example_inputs = {'y': 1}", "model.py: TypeError: Block.forward() got an unexpected keyword"),
    ],
)
def test_a_failure_is_one_line(command, code, message):
    result = run(*command, write(code) if code else "model.py", status=2)
    [line] = result.stderr.splitlines()
    assert line.startswith(f"rewriter: {message}") and not result.stdout


@pytest.mark.parametrize(
    ("option", "message"),
    [("--kernel=plain", "OP=KERNEL"), ("--kernel=rms_norm=fast", "choose from"), ("--disable=rms", "rms_norm")],
)
def test_a_wrong_option_says_what_is_right(option, message):
    assert message in run("show-matches", write(), option, status=2).stderr


def test_debug_adds_the_traceback():
    assert 'model.py", line 3, in <module>' in run("show-matches", write("1 / 0"), "--debug", status=2).stderr


@pytest.mark.parametrize("output", ["model.py", "./link.py", "own_layers.py"])
def test_export_spares_the_model_s_files(output):
    sys.modules.pop("own_layers", None)
    Path("own_layers.py").write_text("WIDTH = 16")
    Path("link.py").symlink_to(write(OFFER + "import own_layers"))
    before = Path(output).read_text()
    assert "would overwrite" in run("export", "model.py:model", "-o", output, status=2).stderr
    assert Path(output).read_text() == before


def test_export_spares_a_folder_s_config():
    qwen.tiny().save_config("net")
    assert "would overwrite" in run("export", "net", "-o", "net/config.json", status=2).stderr


@pytest.mark.parametrize("output", ["out.py", "out.json"])
def test_a_failed_export_changes_nothing(output):
    wrong = OFFER + "example_inputs = (torch.ones(2, 5),)"
    run("export", write(wrong), "-o", output, status=2)
    assert [path.name for path in Path().iterdir()] == ["model.py"]
    run("export", write(), "-o", output)
    exported = Path(output).read_text()
    run("export", write(wrong), "-o", output, status=2)
    assert Path(output).read_text() == exported and "rms_norm" in exported
    assert {path.name for path in Path().iterdir()} == {"model.py", output}


NOISY = """
import atexit, io, os, subprocess, sys
sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
print("print", flush=True)
os.write(1, b"write\\n")
subprocess.run(["echo", "child"])
atexit.register(os.write, 1, b"atexit\\n")
try:
    Block()(torch.ones(2, 5))  # torch logs this error while tracing
except RuntimeError:
    Block()(torch.ones(2, 16))
"""


def test_in_a_pipe_stdout_is_the_json_and_stderr_is_the_user_s_output():
    command = [*COMMAND, "show-matches", write(NOISY), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"FORCE_COLOR": "1"})
    assert result.stderr.split() == ["print", "write", "child", "atexit"]
    assert json.loads(result.stdout)["counts"] == COUNTS


def test_a_terminal_shows_progress_and_names_as_text():
    code = OFFER + "model = torch.nn.Sequential()\nmodel.add_module('[/red]\\x1b[5m', Norm(16))"
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen([*COMMAND, "show-matches", write(code)], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how Linux ends a terminal's output
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert b"Loading the model" in screen
    assert rb"[/red]\x1b[5m" in screen and b"\x1b[5m" not in screen
