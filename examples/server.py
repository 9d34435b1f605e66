"""A whole server: a Qwen-Image pipeline with two LoRAs and a step cache, served from a file, with its counters.

    rewriter build examples/server.py -o server.rw -- warm-up
    echo '{"prompt": "a cat", "lora": "ink"}' | python examples/server.py serve server.rw

The weights are random and tiny, so that it needs no download. It opens a socket only with --port.
"""

import argparse
import base64
import io
import json
import sys
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import diffusers
import torch

import rewriter

LORAS, RANK, WIDTH = ("ink", "oil"), 4, 32
# One request of each kind. Sizes, prompts, seeds and the choice among LoRAs of one rank need none of their own.
WARM_UP = [
    {"prompt": "no adapter"},
    {"prompt": "an adapter", "lora": "ink"},
    {"prompt": "at another strength", "lora": "ink", "strength": 0.5},
    {"prompt": "the other one", "lora": "oil", "strength": 0.8},
]


def make_pipeline(cache: str = "diffusers") -> diffusers.QwenImagePipeline:
    """The same for the build and for the server. A real one comes of `from_pretrained`."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": WIDTH // 2, "axes_dims_rope": (4, 6, 6)}
    transformer = diffusers.QwenImageTransformer2DModel(
        num_layers=3, in_channels=16, out_channels=4, joint_attention_dim=WIDTH, **sizes
    )
    latents = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = diffusers.AutoencoderKLQwenImage(8, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False], **latents)
    pipe = diffusers.QwenImagePipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae.eval(), None, None, transformer)
    pipe.set_progress_bar_config(disable=True)
    for name in LORAS:
        shapes = {"lora_A": (RANK, WIDTH), "lora_B": (WIDTH, RANK)}
        layers = [f"transformer.transformer_blocks.{n}.attn.{linear}" for n in range(3) for linear in ("to_q", "to_v")]
        weights = {f"{layer}.{half}.weight": torch.randn(shapes[half]) / 2 for layer in layers for half in shapes}
        pipe.load_lora_weights(weights, adapter_name=name)
    transformer.eval()
    if cache == "cache-dit":
        import cache_dit

        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.5, enable_separate_cfg=False
        )
        cache_dit.enable_cache(pipe, cache_config=config)
    else:
        transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))
    return pipe


def generate(pipe, prompt: str, size: int = 32, lora: str | None = None, strength: float = 1.0, count: int = 1, seed=0):
    if lora:
        pipe.enable_lora()
        pipe.set_adapters(lora, float(strength))
    else:
        pipe.disable_lora()
    text = torch.tensor(list(prompt.encode()))[None, :, None].mul(torch.linspace(0, 1, WIDTH)).sin()  # for an encoder
    options = {"height": size, "width": size, "num_images_per_prompt": count, "num_inference_steps": 6}
    generator = torch.Generator().manual_seed(seed)
    return pipe(
        prompt_embeds=text,
        prompt_embeds_mask=torch.ones(text.shape[:2]),
        true_cfg_scale=1.0,
        generator=generator,
        **options,
    ).images


class Service:
    def __init__(self, pipe, file: str) -> None:
        """A call that the file does not cover runs as written, so that no request waits for a compile."""
        self.pipe = rewriter.load(pipe, file, max_compiles=0)
        self._lock = threading.Lock()  # the adapters and the step cache belong to one request at a time
        for request in WARM_UP:  # each process traces
            generate(pipe, **request)

    def answer(self, request: str | bytes) -> dict:
        try:
            with self._lock:
                pictures = generate(self.pipe, **json.loads(request))
        except (TypeError, ValueError) as error:
            return {"error": str(error)}
        return {"pictures": list(map(as_png, pictures))}

    def counters(self) -> dict:
        return asdict(rewriter.report(self.pipe).calls)

    def listen(self, port: int) -> ThreadingHTTPServer:
        """On this machine alone. A POST is a request, and a GET gives the counters."""
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.reply(service.counters())

            def do_POST(self) -> None:
                self.reply(service.answer(self.rfile.read(int(self.headers.get("Content-Length", 0)))))

            def reply(self, data: dict) -> None:
                self.send_response(400 if "error" in data else 200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(data).encode())

        return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def as_png(picture) -> str:
    picture.save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=["warm-up", "serve"])
    parser.add_argument("file", nargs="?", default="server.rw", help="what `rewriter build` wrote")
    parser.add_argument("--cache", choices=["diffusers", "cache-dit"], default="diffusers")
    parser.add_argument("--port", type=int, help="serve HTTP, instead of a request for each line of stdin")
    args = parser.parse_args()
    pipe = make_pipeline(args.cache)
    if args.role == "warm-up":
        rewriter.optimize(pipe)  # the denoiser; without this line, `build` takes the VAE too
        for request in WARM_UP:
            generate(pipe, **request)
        return
    service = Service(pipe, args.file)
    if args.port is not None:
        service.listen(args.port).serve_forever()
    for line in filter(str.strip, sys.stdin):
        print(json.dumps({**service.answer(line), "calls": service.counters()}), flush=True)


if __name__ == "__main__":
    main()
