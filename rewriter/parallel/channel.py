"""One process group: tensors go over its own backend, and the ranks' notes to each other over the hosts."""

import hashlib
import pickle
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rewriter._torch.distributed import store_of
from rewriter.errors import RewriteError, summary

_HOW_TO_LAUNCH = (
    "parallel=True needs a process group. Launch one process for each device, as in `torchrun --nproc-per-node 2 "
    'script.py`, and call torch.distributed.init_process_group("nccl"), or "hccl" on Ascend or "gloo" on CPUs, first'
)


class RankFailed(RewriteError):
    """The call has ended on every rank, and each of them knows it."""


def group_of(choice: object) -> "dist.ProcessGroup":
    if choice is True:
        if not (dist.is_available() and dist.is_initialized()):
            raise RewriteError(_HOW_TO_LAUNCH)
        return dist.group.WORLD  # type: ignore[return-value]
    if isinstance(choice, dist.DeviceMesh):
        if choice.ndim > 1:
            raise ValueError('`parallel` takes one dimension of a mesh, as in mesh["tokens"]')
        return choice.get_group()
    if not isinstance(choice, dist.ProcessGroup):
        raise TypeError(f"`parallel` takes True, a DeviceMesh or a ProcessGroup that this rank is in, not {choice!r}")
    return choice


class Channel:
    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()
        self.interrupt: BaseException | None = None  # that came during a wait, and is still to be raised

    @cached_property
    def _hosts(self) -> Any:
        """A note that went over the devices would wait for all that they have been given to do."""
        if "cpu:" in dist.get_backend_config(self._group):
            return self._group
        # `new_group` would need the ranks outside this group, or else go by a count in which ranks may differ.
        store = dist.PrefixStore("rewriter", store_of(self._group))
        return dist.ProcessGroupGloo(store, self.rank, self.size, dist.default_pg_timeout)

    def start(self, sent: Tensor, to_each: bool) -> tuple[Tensor, Any]:
        """As `Link.exchange`, with the work to wait for. It sends bytes, since no backend has every dtype."""
        received = sent.new_empty(sent.shape if to_each else (self.size, *sent.shape))
        if sent.is_cpu and self._hosts is not self._group:
            sent = sent if to_each else torch.stack([sent] * self.size)
            return received, self._hosts.alltoall_base(_bytes(received), _bytes(sent), [], [])
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        collective = dist.all_to_all_single if to_each else gather
        return received, collective(_bytes(received), _bytes(sent), group=self._group, async_op=True)

    def wait(self, work: Any) -> None:
        """A signal's handler runs as the wait ends. The others go on by then, so what it raises has to be put off."""
        try:
            work.wait()
        except BaseException as error:
            try:
                work.wait()
            except RuntimeError:
                raise RankFailed(f"another rank no longer answers: {summary(error)}") from error
            self.interrupt = error

    def compare(self, note: object) -> list[Any]:
        """Every rank's note. Usually they are the same, and then their digests are all that is sent."""
        pickled = pickle.dumps(note)
        heads = self._of_all(len(pickled).to_bytes(8, "big") + hashlib.blake2b(pickled, digest_size=16).digest())
        if len(set(heads)) == 1:
            return [note] * self.size
        longest = max(int.from_bytes(head[:8], "big") for head in heads)
        return list(map(pickle.loads, self._of_all(pickled.ljust(longest))))

    def _of_all(self, data: bytes) -> list[bytes]:
        """Straight to each rank and not round a ring, so that each finds out for itself if one has died."""
        received, work = self.start(torch.frombuffer(bytearray(data * self.size), dtype=torch.int8), to_each=True)
        self.wait(work)
        return [row.tobytes() for row in received.numpy().reshape(self.size, -1)]


def _bytes(x: Tensor) -> Tensor:
    return x.resolve_conj().as_strided((x.numel(),), (1,)).view(torch.int8)
