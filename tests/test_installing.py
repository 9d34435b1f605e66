"""The README's first example, from an installed copy outside the checkout."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_first_example(tmp_path, way):
    python, package = tmp_path / "env" / "bin" / "python", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "env")
    if way == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, package)
        (package,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-deps", package)
    # The requirements are borrowed from this environment, whose editable rewriter a plain path does not activate.
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    (tmp_path / "passes.py").write_text("raise SystemExit('the wrong passes')")
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    extras = "rewriter.export(model, 'page.html', (torch.randn(2, 512),)); print(rewriter.__file__)"
    printed = run(python, "-c", example + extras, cwd=tmp_path)
    assert "with inductor: 1 gelu_mlp, 1 rms_norm" in printed
    assert str(site) in printed
    assert (site / "rewriter/platforms/cpu/csrc/attention.h").exists()
    assert "<script" in (tmp_path / "page.html").read_text()
