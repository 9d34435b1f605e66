"""The kernels that Inductor plans for a model's first block on an H100, before and after rewriting.

It needs a CUDA build of torch and no GPU: the tensors are fake, and Inductor is told an H100's properties.
It counts kernels and the bytes that they move. Nothing is built or timed.
"""

import argparse
from types import SimpleNamespace
from typing import Any
from unittest import mock

import models
import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from rewriter.ir.prologue import split_prologue
from rewriter.options import Options
from rewriter.runtime.session import watching

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
)


def _library_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> Any:
    return torch.ops.rewriter.gpu_attention(query, key, value, 1.0, False, "flash")


def _is_counted(node: Any) -> bool:
    name = str(getattr(node.node, "python_kernel_name", ""))
    is_free = isinstance(node, scheduler.NopKernelSchedulerNode) or "view_as" in name or name == "None"
    return not (node.is_extern() and ("mm" in name or "attention" in name)) and not is_free


def schedule(module: GraphModule) -> list[int]:
    """The bytes that each counted kernel moves. Attention is one library call, as it is on a GPU."""
    for node in module.graph.nodes:
        node.kwargs = tree_map_only(torch.device, lambda _: torch.device("cuda"), dict(node.kwargs))
        if node.target == torch.ops.aten.scaled_dot_product_attention.default:
            node.target = _library_attention
    module.recompile()
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    mode = next(x.fake_mode for x in fakes if torch.is_tensor(x))
    with mode:
        inputs = tree_map_only(torch.Tensor, lambda x: x.new_empty_strided(x.shape, x.stride(), device="cuda"), fakes)
        traced = make_fx(module, select_decomp_table())(*inputs)
    graph = GraphLowering(traced, inputs, shape_env=mode.shape_env, is_inference=True)
    with V.set_fake_mode(mode), V.set_graph_handler(graph), V.set_debug_handler(DebugContext()):
        graph.run(*inputs)
        graph.init_wrapper_code()
        return [n.get_read_write_buffers_sizes() for n in scheduler.Scheduler(graph.operations).nodes if _is_counted(n)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models.add_arguments(parser)
    args = parser.parse_args()
    model, inputs = models.build(args, torch.device("meta"))
    snapshots = {}

    def keep(region: str, graph: Any, given: Any, step: Any) -> Any:
        snapshots.setdefault(region, graph.snapshots)
        return graph(given)

    with watching(model, Options("cuda", preview=True, keep_graphs=True, intercept=keep)) as session:
        model(**inputs)
    graphs = snapshots[next(region.path for region in session.regions if region.is_block)]
    split_prologue(graphs["lowered"])
    with (
        mock.patch.multiple(torch.cuda, get_device_properties=lambda *_: H100, current_device=lambda: 0),
        mock.patch.multiple(CudaInterface, get_device_properties=lambda *_: H100, get_compute_capability=lambda *_: 90),
        mock.patch.object(scheduler, "has_triton", lambda: True),
    ):
        for stage in ("captured", "lowered"):
            moved = schedule(graphs[stage])
            print(f"{stage}: {len(moved)} kernels besides matmuls and attention, which move {sum(moved) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
