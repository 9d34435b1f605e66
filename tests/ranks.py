"""Several ranks for a test: gloo processes on loopback, or one process that plays them all."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from rewriter.ops.links import on_each_rank
from rewriter.parallel.preview import Echo
from rewriter.parallel.team import Team


def on_ranks(count, function, *args, timeout=600):
    """What the function returns on each."""
    with tempfile.TemporaryDirectory() as folder:
        pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(count)]
        futures = [pool.submit(_run, rank, count, folder, function, args) for rank, pool in enumerate(pools)]
        try:
            end = time.monotonic() + timeout
            return [future.result(end - time.monotonic()) for future in futures]
        finally:
            for pool in pools:
                for process in pool._processes.values():
                    process.kill()
                pool.shutdown()


def _run(rank, count, folder, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=300), count, rank)
    with torch.no_grad():
        return function(*args)


def imagined(count):
    """For `parallel=`. Calls have to be made through `emulated`."""
    return Team(Echo(count))


def emulated(model, *args, **kwargs):
    return on_each_rank(lambda: model(*args, **kwargs))[0]


@contextmanager
def fake_group(count, backend="fake"):
    """This process is the first of the ranks, and nothing is sent."""
    dist.init_process_group(backend, store=FakeStore(), rank=0, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()
