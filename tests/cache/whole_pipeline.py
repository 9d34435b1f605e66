"""One process of test_two_processes.py: python whole_pipeline.py (build | serve) FILE"""

import json
import sys

import qwen
import torch
from helpers import error

import rewriter

role, file = sys.argv[1:]
pipe = qwen.with_text_encoder(qwen.pipeline())
prompt, size = ("a cat", 32) if role == "build" else ("two dogs on a beach", 36)


def picture():
    generator = torch.Generator().manual_seed(0)
    return pipe(prompt, height=size, width=size + 16, num_inference_steps=2, generator=generator, output_type="pt")[0]


expected = picture()
if role == "build":
    rewriter.optimize(pipe, components="all", strict=True)
else:
    rewriter.load(pipe, file, max_compiles=0, strict=True)
difference, report = error(picture(), expected), rewriter.report(pipe)
if role == "build":
    rewriter.save(pipe, file)
counts, origins = {x.name: x.counts for x in report.components}, [made.origin for made in report.compiles]
print(json.dumps({"error": difference, "backend": report.backend, "counts": counts, "origins": origins}))
