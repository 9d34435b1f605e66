"""`calibrate`, on a small sampler whose denoisers change smoothly with time."""

import copy
import gc
import json
import pickle
import random
import threading
import types
import weakref

import numpy
import pytest
import torch
from helpers import error
from torch import nn
from toys import Stack
from typer.testing import CliRunner

import rewriter
from rewriter.cli import app
from rewriter.runtime import calibration

STEPS = 24


class Denoiser(Stack):
    def __init__(self):
        super().__init__(2, width=32)
        self.head, self.runs = nn.Linear(32, 16), []

    def forward(self, x, t, text, residual=0):
        self.runs.append(float(t))
        return {"sample": 0.3 * super().forward(x + text.mean(1, keepdim=True) + t / 1000 + residual)}


class Pipe:
    """Its inputs have more channels than its outputs, as an edit model's do."""

    def __init__(self, experts=False, control=False):
        torch.manual_seed(0)
        self.transformer = Denoiser()
        self.transformer_2 = Denoiser() if experts else None
        self.controlnet = Denoiser() if control else None

    def __call__(self, seed=None, steps=STEPS, branches=1, until=99, start=0, batch=1, tokens=20, scale=2.0, then=None):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        x, picture = torch.randn(2, batch, tokens, 16, generator=generator)
        texts = [torch.randn(batch, 3 + (seed or 0) % 3, 32, generator=generator) for _ in range(branches)]
        for index, t in list(enumerate(torch.linspace(1000, 0, steps + 1)[:-1]))[start:]:
            model = self.transformer_2 if self.transformer_2 and t < 550 else self.transformer
            both = torch.cat([x, picture], -1)
            extra = [self.controlnet(both, t / 1000, texts[0])["sample"].repeat(1, 1, 2)] if self.controlnet else []
            *others, main = (
                model(both, t.expand(1), text, *extra)["sample"] for text in texts[-1 if index >= until else 0 :]
            )
            x = x - main.add_(sum(scale * (main - other) for other in others)) / steps
            if then:
                then(index, texts)
        return x

    @property
    def runs(self):
        """Since the last look."""
        models = [x for x in vars(self).values() if x]
        count = sum(len(x.runs) for x in models)
        for model in models:
            model.runs.clear()
        return count


def calibrated(pipe=None, kinds=({},), **options):
    requests = [{**kind, "seed": seed} for kind in kinds for seed in (0, 1)]
    options = {"max_error": 0.003, "skip_steps": True, "backend": "eager", **options}
    report = rewriter.calibrate(pipe := pipe or Pipe(), requests, **options)
    assert pipe.runs
    return pipe, report


@pytest.mark.parametrize(
    ("parts", "kind"),
    [
        ({}, {"branches": 2}),
        ({}, {"branches": 3, "until": 10}),
        ({"experts": True}, {"start": 4}),
        ({"control": True}, {}),
    ],
)
def test_steps_are_skipped_within_the_budget(parts, kind):
    original, (pipe, report) = Pipe(**parts), calibrated(Pipe(**parts), [kind])
    found = report.calibration
    assert 0 < found.error <= found.target < 0.003 and found.runs <= found.most_runs
    assert error(pipe(seed=1, **kind), original(seed=1, **kind)) == pytest.approx(found.requests[1].error, 1e-3)
    assert pipe.runs == found.requests[1].calls - found.requests[1].forecast < 0.7 * original.runs
    unseen = {"seed": 5, "batch": 3, **kind}  # with another length of prompt too
    assert 1e-5 < error(first := pipe(**unseen), original(**unseen)) < 0.003 and torch.equal(pipe(**unseen), first)
    assert rewriter.report(pipe).calibration.forecast_calls == 3 * found.requests[1].forecast
    assert torch.equal(rewriter.restore(pipe)(**unseen), original(**unseen))


@pytest.fixture(scope="module")
def stored():
    with torch.no_grad():
        return pickle.dumps(calibrated(kinds=[{"branches": 2, "scale": 2}, {"steps": 12}])[0])


@pytest.fixture
def pipe(stored):
    return pickle.loads(stored)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ({"branches": 2, "steps": 30}, "steps"),
        ({"branches": 2, "start": 3}, "steps"),
        ({"branches": 3}, "guidance"),
        ({"branches": 2, "tokens": 21}, "size"),
        ({"branches": 2, "scale": 7}, "scale is 7.0, not 2.0"),
    ],
)
def test_another_kind_of_request_runs_every_step(pipe, kind, reason):
    with pytest.warns(rewriter.RewriteWarning, match=f"not calibrated.*{reason}"):
        assert error(pipe(seed=3, **kind), (original := Pipe())(seed=3, **kind)) < 1e-5
    assert pipe.runs == original.runs and [x.kind for x in rewriter.report(pipe).fallbacks] == ["not calibrated"]
    pipe(seed=3, steps=12)
    assert pipe.runs < 12


def test_another_config_of_the_scheduler_is_another_kind():
    class Scheduled(Pipe):
        scheduler = types.SimpleNamespace(config={"algorithm": "ode", "_version": 1})

    pipe, _ = calibrated(Scheduled(), [{"steps": 12}])
    pipe.scheduler.config["_version"] = 2
    assert pipe(seed=3, steps=12).isfinite().all() and pipe.runs < 12
    pipe.scheduler.config["algorithm"] = "sde"
    with pytest.warns(rewriter.RewriteWarning, match="algorithm is sde, not ode"):
        pipe(seed=3, steps=12)
    assert pipe.runs == 12


def test_a_prompt_that_changes_part_way_is_not_forecast(pipe):
    def swap(index, texts):
        texts[1].mul_(-3 if index == 9 else 1)

    with pytest.warns(rewriter.RewriteWarning, match="changed part-way"):
        assert error(pipe(seed=3, branches=2, then=swap), Pipe()(seed=3, branches=2, then=swap)) < 0.003


def test_no_state_passes_between_requests(pipe):
    def abort(index, texts):
        if index == 5:
            kept.append(weakref.ref(texts[0]))
            raise KeyboardInterrupt

    expected, kept, results, barrier = [pipe(seed=x, branches=2) for x in (2, 3)], [], {}, threading.Barrier(2)
    with pytest.raises(KeyboardInterrupt):
        pipe(seed=2, branches=2, then=abort)
    with pytest.warns(rewriter.RewriteWarning, match="not calibrated"):  # it goes on where that one stopped
        assert error(pipe(seed=2, branches=2, start=6), Pipe()(seed=2, branches=2, start=6)) < 1e-5
    gc.collect()
    assert kept[0]() is None

    @torch.no_grad()
    def serve(seed):
        results[seed] = pipe(seed=seed, branches=2, then=lambda *_: barrier.wait(60))

    threads = [threading.Thread(target=serve, args=[seed]) for seed in (2, 3)]
    [x.start() for x in threads], [x.join() for x in threads]
    assert torch.equal(results[2], expected[0]) and torch.equal(results[3], expected[1])


@pytest.mark.parametrize("write", [lambda x: x.data.mul_(1.5), lambda x: x[1, 1].add_(1)])
def test_new_weights_are_not_calibrated_and_the_old_ones_are(pipe, write):
    expected, weights, other = pipe(seed=3, steps=12), copy.deepcopy(pipe.transformer.state_dict()), Pipe()
    for each in (pipe, other):
        write(each.transformer.blocks[0].mlp[0].weight)
    with pytest.warns(rewriter.RewriteWarning, match="not calibrated"):
        assert error(pipe(seed=3, steps=12), other(seed=3, steps=12)) < 1e-5
    pipe.transformer.load_state_dict(weights)
    assert torch.equal(pipe(seed=3, steps=12), expected)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_replaced_forward_is_reported(pipe, compiles):
    assert "no step is skipped" not in " ".join(str(rewriter.report(pipe)).split())
    if compiles:
        pipe.transformer.compile(backend="eager")
    else:
        pipe.transformer.forward = types.MethodType(Denoiser.forward, pipe.transformer)
    assert "no step is skipped" in " ".join(str(rewriter.report(pipe)).split())


@pytest.mark.filterwarnings("ignore:.*they still run in int8")
def test_eight_bits_and_steps_share_the_budget_and_are_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "has_ranks", lambda: True)  # so that no clock decides
    pipe, report = calibrated(Pipe(experts=True), precision="int8", max_error=0.02)
    assert [(x.name, x.remark == "chosen") for x in report.calibration.techniques][-1] == ("both", True)
    assert {x.component for x in report.precision if x.is_eight_bit} == {"transformer", "transformer_2"}
    assert error(result := pipe(seed=4), Pipe(experts=True)(seed=4)) < 0.02
    rewriter.save(pipe, tmp_path / "file")
    runs = pipe.runs
    for other in (rewriter.load(Pipe(experts=True), tmp_path / "file"), copy.deepcopy(pipe)):
        assert torch.equal(other(seed=4), result) and other.runs == runs
        assert rewriter.report(other).calibration.requests == report.calibration.requests


def test_if_nothing_fits_nothing_lossy_runs():
    with pytest.warns(rewriter.RewriteWarning, match="nothing lossy runs"):
        pipe, report = calibrated(kinds=[{"steps": 5}], precision="int8", max_error=2e-6)
    assert error(pipe(seed=3, steps=5), Pipe()(seed=3, steps=5)) < 2e-6 and pipe.runs == 5
    assert not any(x.is_eight_bit for x in report.precision)


def test_the_random_state_is_put_back():
    class Restless(Pipe):
        def __call__(self, generator, noise):
            drawn = random.random() + numpy.random.rand() + torch.rand((), generator=generator)
            return super().__call__(steps=10) * drawn + noise.mul_(2)

    def states():
        return (
            random.getstate(),
            numpy.random.get_state()[1:3][1],
            torch.get_rng_state().tolist(),
            own.get_state().tolist(),
        )

    pipe, own, noise = Restless(), torch.Generator(), torch.ones(16)
    before, requests = states(), [{"generator": own, "noise": noise}] * 2
    first, second = rewriter.calibrate(
        pipe, requests, max_error=0.01, skip_steps=True, backend="eager"
    ).calibration.requests
    assert first.forecast and first.error != second.error and states() == before and noise.eq(1).all()


class Cached(Denoiser):
    def forward(self, x, t, *rest):
        if t % 2 < 1:
            self.latest = super().forward(x, t, *rest)["sample"]
        return {"sample": self.latest.clone()}


def test_another_step_cache_is_refused_and_a_failure_changes_nothing(pipe):
    (other := Pipe()).transformer = Cached()
    with pytest.raises(rewriter.RewriteError, match="another step cache"):
        calibrated(other)
    assert not any("forward" in vars(x) or x._forward_pre_hooks for x in other.transformer.modules())
    expected = pipe(seed=3, steps=12)
    with pytest.raises(TypeError, match="colour"):
        calibrated(pipe, [{"colour": "red"}])
    assert torch.equal(pipe(seed=3, steps=12), expected)
    pipe.transformer.enable_teacache = True
    with pytest.warns(rewriter.RewriteWarning, match="another step cache"):
        assert error(pipe(seed=3, steps=12), Pipe()(seed=3, steps=12)) < 1e-5


@pytest.mark.parametrize(
    ("requests", "options", "message"),
    [
        ([], {}, "requests"),
        ({"seed": 1}, {}, "requests"),
        ([{}], {"max_error": 0}, "above 0"),
        ([{}], {"skip_steps": False}, "nothing to calibrate"),
        ([{}], {"sheet": "a.png"}, "html"),
    ],
)
def test_bad_arguments(requests, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rewriter.calibrate(Pipe(), requests, **{"max_error": 0.1, "skip_steps": True, **options})


SCRIPT = """
import diffusers, torch
torch.manual_seed(0)
unet = diffusers.UNet2DModel(8, down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[32],
                             layers_per_block=1, add_attention=False)
unet.time_embedding.linear_1.weight.data.zero_()
class Pipeline(diffusers.DDIMPipeline):
    def __call__(self, prompt, **rest):
        return super().__call__(**rest)
pipe = Pipeline(unet, diffusers.DDIMScheduler(beta_end=0.002, clip_sample=False))
pipe.set_progress_bar_config(disable=True)
requests = [{"prompt": "<b>", "num_inference_steps": 10, "generator": torch.Generator().manual_seed(x)} for x in (0, 1)]
"""


def test_the_command_writes_a_sheet_of_a_real_pipelines_pictures(tmp_path):
    (script := tmp_path / "my script.py").write_text(SCRIPT)
    options = ["--max-error", "0.05", "--skip-steps", "--backend", "eager", "--json", "-o", str(tmp_path / "a.html")]
    done = CliRunner().invoke(app, ["calibrate", str(script), *options])
    assert done.exit_code == 0, done.output
    assert all(x["forecast"] and x["psnr"] > 25 for x in json.loads(done.stdout)["calibration"]["requests"])
    sheet = (tmp_path / "a.html").read_text()
    assert sheet.count("data:image/png") == 4 and "<circle" in sheet and "&lt;b&gt;" in sheet
    script.write_text("pipe = 1")
    assert "`requests`" in CliRunner().invoke(app, ["calibrate", str(script), *options]).output
