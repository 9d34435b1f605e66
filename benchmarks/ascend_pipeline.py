"""Runs a small Qwen-Image pipeline with random weights on the simulated Ascend device, from prompts to pictures.

    tests/platforms/ascend/simulate benchmarks/ascend_pipeline.py

For eager, rewriter and MindIE-SD alone it prints each request's error, compiles and launches. They are no times.
"""

import warnings
from itertools import product
from typing import NamedTuple

import diffusers
import tokenizers
import torch
import transformers
from ascend_launches import with_mindie_alone
from simulator import launches
from torch._dynamo.utils import counters

import rewriter

PROMPTS = ("A fox", "A lighthouse at dusk", "A shop window with a neon sign that reads OPEN ALL NIGHT")
SIZES = ((32, 32), (32, 48))
BLOCKS, STEPS = 4, 2


def small_pipeline() -> diffusers.QwenImagePipeline:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config={**sizes, **heads, "num_hidden_layers": 1, "rope_parameters": rope},
        vision_config={**sizes, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    )
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    latents = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    pipe = diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=8, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False], **latents
        ).eval(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(encoder).eval(),
        tokenizer=transformers.Qwen2Tokenizer(vocab={letter: i for i, letter in enumerate(letters)}, merges=[]),
        transformer=diffusers.QwenImageTransformer2DModel(
            num_layers=BLOCKS, num_attention_heads=2, in_channels=16, out_channels=4, joint_attention_dim=32
        ).eval(),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe.to("npu", torch.bfloat16)


class Request(NamedTuple):
    picture: torch.Tensor
    compiles: int
    launches: int  # in the transformer's last step


def serve(pipe: diffusers.QwenImagePipeline) -> list[Request]:
    steps = []
    pipe.transformer.register_forward_pre_hook(lambda *_: launches.clear())
    pipe.transformer.register_forward_hook(lambda *_: steps.append(launches.total()))
    requests = []
    for (height, width), prompt in product(SIZES, PROMPTS):
        graphs, generator = counters["stats"]["unique_graphs"], torch.Generator().manual_seed(0)
        settings = {"height": height, "width": width, "num_inference_steps": STEPS, "true_cfg_scale": 1}
        picture = pipe(prompt, **settings, generator=generator, output_type="pt").images.cpu().double()
        requests.append(Request(picture, counters["stats"]["unique_graphs"] - graphs, steps[-1]))
    return requests


def main() -> None:
    warnings.filterwarnings("ignore", module="mindiesd|torch_npu|torch._inductor")
    diffusers.logging.set_verbosity_error()
    eager = serve(small_pipeline())
    ours = serve(pipe := rewriter.optimize(small_pipeline(), strict=True))
    report = rewriter.report(pipe)
    pipe = small_pipeline()
    pipe.transformer.forward = with_mindie_alone(pipe.transformer.forward)
    alone = serve(pipe)

    print(f"On {report.platform} ({report.chip}, simulated) with {report.backend}: {dict(report.counts)}")
    print(f"Launches are those of one step of {BLOCKS} blocks in bf16. Errors are the picture's, against eager.\n")
    print(f"{'':16}{'eager':>9}{'MindIE-SD alone':>29}{'rewriter':>29}")
    print(f"{'size':7}{'letters':>9}{'launches':>9}" + f"{'error':>11}{'compiles':>9}{'launches':>9}" * 2)
    for ((height, width), prompt), plain, *others in zip(product(SIZES, PROMPTS), eager, alone, ours, strict=True):
        row = f"{f'{height}x{width}':7}{len(prompt):9}{plain.launches:9}"
        for other in others:
            error = (other.picture - plain.picture).norm() / plain.picture.norm()
            row += f"{error:11.1e}{other.compiles:9}{other.launches:9}"
        print(row)


if __name__ == "__main__":
    main()
