"""Seconds from `optimize` through four shapes on 60 narrow blocks, beside diffusers' `compile_repeated_blocks`.

Each run is a process of its own: one with empty caches, then one that finds them filled. For rewriter, a third has
empty caches again, and the file that the first has saved.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

WAYS = ("compile_repeated_blocks", "rewriter")
SHAPES = [((8, 8), 19), ((8, 12), 7), ((12, 8), 40), ((16, 16), 77)]  # the image's grid, and text tokens


def start(way: str, args: argparse.Namespace) -> None:
    import torch
    from diffusers import QwenImageTransformer2DModel

    dtype = getattr(torch, args.dtype)
    model = QwenImageTransformer2DModel(num_layers=args.blocks, num_attention_heads=args.heads, joint_attention_dim=64)
    torch.nn.Module.to(model, args.device, dtype).eval()
    began = time.perf_counter()
    if way == "rewriter":
        import rewriter

        if args.load:
            rewriter.load(model, args.load, max_compiles=0, strict=True)
        else:
            rewriter.optimize(model, strict=True)
    else:
        model.compile_repeated_blocks(dynamic=True)
    with torch.no_grad():
        for grid, text in SHAPES:
            image, prompt = (torch.randn(1, n, 64).to(args.device, dtype) for n in (grid[0] * grid[1], text))
            model(image, prompt, timestep=torch.rand(1, device=args.device), img_shapes=[[(1, *grid)]])[0].cpu()
    print(time.perf_counter() - began)
    if args.save and way == "rewriter":
        rewriter.save(model, args.save)


def in_new_process(way: str, caches: str, *more: str) -> float:
    # Inductor keeps its precompiled header in the temporary folder, whatever its cache's folder is.
    folders = dict.fromkeys(["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "REWRITER_CACHE_DIR"], caches)
    command = [sys.executable, *sys.argv, "--only", way, *more]
    printed = subprocess.run(command, env=os.environ | folders, stdout=subprocess.PIPE, check=True, text=True).stdout
    return float(printed.split()[-1])


def import_seconds() -> float:
    code = "import time, torch; t = time.perf_counter(); import rewriter; print(time.perf_counter() - t)"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--blocks", type=int, default=60)
    parser.add_argument("--heads", type=int, default=1, help="of 128 channels each")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", choices=WAYS, help="one run in this process, with the caches as they are")
    parser.add_argument("--save", help="with --only, the file to write afterwards")
    parser.add_argument("--load", help="with --only, the file to start from")
    args = parser.parse_args()
    if args.only:
        return start(args.only, args)
    runs: dict[tuple[str, str], list[float]] = {}
    for _ in range(args.rounds):
        for way in WAYS:
            with tempfile.TemporaryDirectory() as caches, tempfile.TemporaryDirectory() as others:
                file = f"{caches}/model.rw"
                starts = {"empty caches": (caches, "--save", file), "warm caches": (caches,)}
                if way == "rewriter":
                    starts["a file"] = others, "--load", file
                for state, arguments in starts.items():
                    runs.setdefault((way, state), []).append(in_new_process(way, *arguments))
    for (way, state), seconds in runs.items():
        peer = statistics.median(runs[WAYS[0], "warm caches" if state == "a file" else state])
        median, spread = statistics.median(seconds), f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"{way}, {state}: {median:.1f} s ({spread}), {median / peer:.2f} of the peer's")
    print(f"import rewriter, after torch: {statistics.median(import_seconds() for _ in range(3)):.3f} s")


if __name__ == "__main__":
    main()
