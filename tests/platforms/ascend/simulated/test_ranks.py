"""Split tokens on the vendor's kernels, as the first rank of a fake group. The check plays all ranks on the device."""

import pytest
import qwen
import torch
from machine import launched_by, needs_norm_rope_concat, on_npu, only_a2
from ranks import fake_group

import rewriter


@only_a2
@needs_norm_rope_concat
@pytest.mark.skipif(torch.__version__ < "2.12", reason="an older fake group gives no results")
@pytest.mark.parametrize(
    ("heads", "op", "count"), [(4, "all_to_all", 4), pytest.param(3, "all_gather", 2, marks=pytest.mark.slow)]
)
def test_a_split_block_keeps_its_kernels(heads, op, count):
    inputs = on_npu(qwen.inputs(dtype=torch.bfloat16, batch=1, grid=(5, 7), valid=[6]))
    with fake_group(4, "cpu:fake,npu:fake"):
        model = qwen.tiny(dtype=torch.bfloat16, heads=heads, head_size=128).npu()
        rewriter.optimize(model, parallel=True, strict=True)(**inputs)
        launched = launched_by(model, **inputs)
    report, shard = rewriter.report(model), (9 + 3) * heads * 128 * 2
    assert (len(report.split), report.fallbacks, report.unchecked) == (2, [], [])
    assert (launched["aclnnNormRopeConcat"], launched["aclnnFlashAttentionScore"]) == (2, 2)
    assert launched["aclnnAdaLayerNorm"] == 9
    sent = shard * 3 // 4 if op == "all_to_all" else shard * 3
    assert [(x.op, x.bytes) for x in report.collectives[:-1]] == [(op, sent)] * 2 * count
