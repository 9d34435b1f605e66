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
parser.add_argument("--precision", choices=["int8", "fp8"])
parser.add_argument("--max-error", type=float, help="the budget for the precision, such as 0.03")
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


def picture(name: str, warm_up: int = 2) -> np.ndarray:
    pipe(**request, num_inference_steps=warm_up)
    start = time.perf_counter()
    (image,) = pipe(**request, num_inference_steps=args.steps, generator=torch.Generator().manual_seed(0)).images
    print(f"{name}.png: {time.perf_counter() - start:.1f} s")
    image.save(f"{name}.png")
    return np.asarray(image, dtype=float)


before = picture("before")
rewriter.optimize(pipe, precision=args.precision, max_error=args.max_error)
after = picture("after", 25 if args.max_error else 2)  # a budget is checked up to the 50th call; a step makes two
print(rewriter.report(pipe))
print(f"\nmean difference: {np.abs(after - before).mean():.2f} of 255")
print(f"PSNR: {10 * np.log10(255**2 / max(np.square(after - before).mean(), 1e-10)):.1f} dB")
