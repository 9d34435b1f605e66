import copy

import pytest
import qwen
import torch
from helpers import assert_within_policy, error, in_fp32

import rewriter
from rewriter.cli.doctor import examine
from rewriter.platforms.gpu import libraries

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def check(dtype=torch.bfloat16, steps=1, **options):
    reference = qwen.tiny("edit", dtype, heads=4, head_size=64).cuda()
    model, results = rewriter.optimize(copy.deepcopy(reference), strict=True, **options), []
    for step in range(steps):
        reference.transformer_blocks[1].attn.to_v.weight.mul_(1.1)
        model.load_state_dict(reference.state_dict())
        precise = copy.deepcopy(reference).float()
        for text, valid in [(9, [3, 9 - step]), (21, None)]:
            inputs = qwen.inputs("edit", dtype, grid=(16, 16), text=text, valid=valid)
            inputs = {name: x.cuda() if torch.is_tensor(x) else x for name, x in inputs.items()}
            results.append((model(**inputs), reference(**inputs), precise(**in_fp32(inputs))))
    for result in results:  # afterwards, so that an overwritten one shows
        assert_within_policy(*result)
    assert rewriter.report(model).counts == qwen.counts()
    return rewriter.report(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_qwen_image(dtype):
    assert check(dtype).backend == "inductor"


@pytest.mark.parametrize("name", libraries.NAMES)
def test_each_attention_library(name):
    if name not in libraries.installed():
        pytest.skip(f"{name} is not installed")
    report = check(backend="eager", kernels={"attention": name})
    assert {site.kernel for site in report.matches if site.op == "attention"} == {name}


def test_gelu_in_the_epilogue():
    assert "gelu_epilogue" in {site.kernel for site in check(kernels={"gelu_mlp": "gelu_epilogue"}).matches}


def test_cuda_graphs():
    assert check(steps=4, backend="inductor_cudagraphs").backend == "inductor_cudagraphs"


def test_the_doctor():
    assert examine("rocm" if torch.version.hip else "cuda", check=True).ok


@pytest.mark.filterwarnings("ignore:.*its linears measured")
@pytest.mark.parametrize("originals", ["device", "host"])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_eight_bits(precision, originals):
    reference, inputs = qwen.tiny(dtype=torch.bfloat16, head_size=64).cuda(), qwen.inputs(dtype=torch.bfloat16)
    inputs = {name: x.cuda() if torch.is_tensor(x) else x for name, x in inputs.items()}
    options = {"precision": precision, "max_error": 0.05, "originals": originals, "strict": True}
    model = rewriter.optimize(copy.deepcopy(reference), **options)
    for _ in range(3):
        assert error(model(**inputs)[0], reference(**inputs)[0]) < 0.05
    kernels = {x.kernel for x in rewriter.report(model).precision if x.is_eight_bit}
    assert kernels and ("plain" not in kernels or torch.cuda.get_device_capability() < (8, 9))
