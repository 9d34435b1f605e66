"""examples/server.py, as docs/serving.md runs it."""

import gc
import http.client
import io
import json
import sys
import threading

import pytest
import server
from typer.testing import CliRunner

import rewriter
from rewriter.cache.artifacts import stop_sharing
from rewriter.cli import app


def over_http(service, *requests):
    with service.listen(0) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        try:
            for method, body in requests:
                connection = http.client.HTTPConnection(*listening.server_address)
                connection.request(method, "/", body)
                with connection.getresponse() as response:
                    yield response.status, json.load(response)
        finally:
            listening.shutdown()


@pytest.fixture
def build(tmp_path, monkeypatch):
    def run(*arguments):
        thresholds = gc.get_threshold()
        result = CliRunner().invoke(app, ["build", server.__file__, "-o", file := str(tmp_path / "file"), *arguments])
        gc.set_threshold(*thresholds)
        assert result.exit_code == 0, result.output
        stop_sharing()
        return file

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("REWRITER_CACHE_GRAPHS", "0")
    return run


def assert_serves_from_the_file(service, plain, **request):
    request |= {"prompt": "two dogs on a beach", "size": 48, "seed": 5}
    before = service.counters()["optimized"]
    (ours,), (theirs,) = server.generate(service.pipe, **request), server.generate(plain, **request)
    assert max(abs(a - b) for a, b in zip(ours.tobytes(), theirs.tobytes(), strict=True)) <= 1
    assert server.generate(plain, **request | {"lora": None})[0].tobytes() != theirs.tobytes()
    calls = service.counters()
    assert calls["as_written"] == 0 and 0 < calls["optimized"] - before < 6 * (3 + 2)  # the cache skips blocks
    assert {x.origin for x in rewriter.report(service.pipe).compiles} <= {"file", "shared"}


def test_a_file_serves_other_requests_and_counts_those_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "WARM_UP", server.WARM_UP[1:2])
    server.generate(built := rewriter.optimize(server.make_pipeline(), backend="eager"), **server.WARM_UP[0])
    rewriter.save(built, tmp_path / "file")
    service = server.Service(server.make_pipeline(), tmp_path / "file")
    assert_serves_from_the_file(service, rewriter.restore(built), lora="ink")
    with pytest.warns(rewriter.RewriteWarning, match="axis 0 of .* was 1.*before `save`") as warned:
        assert len(service.answer('{"prompt": "a cat", "lora": "ink", "count": 2}')["pictures"]) == 2
    assert sum(x.category is rewriter.RewriteWarning for x in warned) == 1
    good, bad, counters = over_http(
        service, ("POST", '{"prompt": "a cat", "lora": "ink"}'), ("POST", '{"colour": 1}'), ("GET", None)
    )
    assert (good[0], len(good[1]["pictures"]), bad[0]) == (200, 1, 400)
    (cause,) = counters[1]["causes"]
    assert cause["kind"] == "recompiles" and cause["count"] == counters[1]["as_written"] > 0


@pytest.mark.slow
def test_the_commands_of_the_docs(build, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["server.py", "serve", build("--", "warm-up")])
    monkeypatch.setattr(sys, "stdin", io.StringIO('{"prompt": "a cat", "lora": "ink"}\n'))
    server.main()
    answer = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert len(answer["pictures"]) == 1 and answer["calls"]["optimized"] > 0
    assert {cause["kind"] for cause in answer["calls"]["causes"]} <= {"no gain"}


@pytest.mark.slow
def test_with_cache_dit(build, monkeypatch):
    pytest.importorskip("cache_dit")

    def pipeline():  # cache-dit patches the class
        monkeypatch.setattr("diffusers.QwenImagePipeline", type("QwenImagePipeline", (original,), {}))
        return server.make_pipeline("cache-dit")

    original = server.diffusers.QwenImagePipeline
    monkeypatch.setattr("diffusers.QwenImagePipeline", type("QwenImagePipeline", (original,), {}))
    file = build("--backend", "eager", "--", "warm-up", "--cache", "cache-dit")
    assert_serves_from_the_file(server.Service(pipeline(), file), pipeline(), lora="oil", strength=0.3)
