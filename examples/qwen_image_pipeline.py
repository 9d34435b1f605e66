"""Makes a picture with a published Qwen-Image checkpoint before and after `optimize`, and compares the two."""

import argparse
import time

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image

import rewriter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", nargs="?", default="Qwen/Qwen-Image", help="a Hub id or a folder")
parser.add_argument("--prompt", default="A lighthouse at dusk, with a sign that reads OPEN")
parser.add_argument("--image", type=Image.open, help="the picture to change, for an edit checkpoint")
parser.add_argument("--size", type=int, help="the height and width in pixels, instead of the pipeline's own")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--device", default=str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
args = parser.parse_args()

pipe = DiffusionPipeline.from_pretrained(args.checkpoint, torch_dtype=torch.bfloat16).to(args.device)
request = {
    "prompt": args.prompt,
    "negative_prompt": " ",
    "true_cfg_scale": 4.0,
    "height": args.size,
    "width": args.size,
}
request |= {"image": args.image} if args.image else {}


def picture(name: str) -> np.ndarray:
    pipe(**request, num_inference_steps=2)  # warms up, and compiles
    start = time.perf_counter()
    (image,) = pipe(**request, num_inference_steps=args.steps, generator=torch.Generator().manual_seed(0)).images
    print(f"{name}.png: {time.perf_counter() - start:.1f} s")
    image.save(f"{name}.png")
    return np.asarray(image, dtype=float)


before = picture("before")
rewriter.optimize(pipe)
after = picture("after")
print(rewriter.report(pipe))
print(f"\nmean difference: {np.abs(after - before).mean():.2f} of 255")
