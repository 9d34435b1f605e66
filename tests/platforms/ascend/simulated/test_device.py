"""The simulated device: torch_npu's own kernels on real `npu` tensors, with right values and counted launches."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from machine import launched_by, on_npu, only_a2
from simulator import CHIP, calls, failing, launches, waits
from simulator.operators.limits import ContractError
from torch.testing import assert_close


def masked_write(x):
    y = x.clone()
    y[x[..., 0] > 0] = x[x[..., 0] > 0] * 2
    return y


OPERATORS = {
    "numbers": lambda x: 1 - 2**x * 0.1,
    "casts": lambda x: x.half().float(),
    "gaps": lambda x: x[:, 1:, ::2].transpose(0, 1).contiguous(),
    "matmul": lambda x: F.linear(x, x[0, 0], x[0, 0, :, 0]).softmax(-1),
    "fused attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "unfused attention": lambda x: F.scaled_dot_product_attention(x, x, x, x[0, 0, :, :4]),
    "convolution": lambda x: F.group_norm(F.conv2d(x, x[:, :, :2, :2]), 2),
    "complex": lambda x: torch.view_as_real(torch.polar(x.abs(), x).conj() * torch.complex(x, x)),
    "sizes from data": lambda x: [x[x > 0], (x > 0).nonzero(), x.round().unique()],
    "masked write": masked_write,
    "one_hot": lambda x: F.one_hot(x.argmax(-1)),
    "out": lambda x: torch.add(x, x, out=x.new_empty(0)),
    "python values": lambda x: [torch.equal(x, x), torch.equal(x, x + 1), x[0, 0, 0, 0].item()],
}


def test_it_is_the_chip():
    assert torch.npu.is_available()
    assert torch_npu.npu.get_soc_version() // 10 == {"duo": 20, "a2": 22, "a3": 25, "a5": 26}[CHIP]


@pytest.mark.parametrize("name", OPERATORS)
def test_values_are_the_cpus(name):
    x = torch.randn(2, 3, 4, 8)
    assert_close(OPERATORS[name](on_npu(x)), OPERATORS[name](x), check_device=False)


@only_a2
def test_launches_and_waits_are_counted_apart():
    x = on_npu(torch.randn(4, 4))
    waits.clear()
    counted = launched_by(lambda: (x.T.contiguous().half() + 1).view(-1))
    assert (counted, waits) == ({"aclnnInplaceCopy": 2, "aclnnAdds": 1}, {})
    assert (launched_by(x[0, 0].item), waits.total()) == ({"aclrtMemcpy": 1}, 1)


@only_a2
def test_the_vendors_operators_keep_their_limits_and_strides():
    x = on_npu(torch.randn(2, 3, 8))
    assert torch_npu.npu_rms_norm(x.transpose(0, 1), x[0, 0])[0].is_contiguous()
    assert (calls, launches["aclnnRmsNorm"]) == ({"npu_rms_norm": 1}, 1)
    with pytest.raises(ContractError, match="rank"):
        torch_npu.npu_rms_norm(x[0, 0], x[0, 0])


@only_a2
def test_what_has_no_arithmetic_or_is_told_to_fail_raises():
    x = on_npu(torch.randn(2, 8))
    with pytest.raises(RuntimeError, match="no arithmetic for the operator that launches aclnnGemmaRmsNorm"):
        torch_npu.npu_gemma_rms_norm(x, x[0])
    failing.add("aclnnSin")
    with pytest.raises(RuntimeError, match="aclnnSin is not in this CANN"):
        x.sin()


@only_a2
def test_random_numbers_follow_the_devices_seed():
    state = torch.get_rng_state()
    first, second = (torch.randn(4, device="npu").cpu() for _ in range(2))
    assert torch.equal(state, torch.get_rng_state())
    torch.npu.manual_seed(0)
    assert torch.equal(torch.randn(4, device="npu").cpu(), first)
    assert not torch.equal(first, second)


@only_a2
def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "sibling.py").write_text("STATUS = 7")
    (tmp_path / "script.py").write_text(
        "import sys, sibling, simulator\n"
        "print(__name__, simulator.CHIP, 'mindiesd' in sys.modules, *sys.argv)\n"
        "sys.exit(sibling.STATUS)"
    )
    release = ".".join(torch.__version__.split(".")[:2])
    command = [sys.executable, Path(__file__).parents[1] / "simulate", "--torch", release, "--chip", "a3", "script.py"]
    done = subprocess.run([*command, "--chip", "-m"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "__main__ a3 False script.py --chip -m\n"), done.stderr
