"""Times candidates for one computation in interleaved rounds, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

Run = Callable[[], Any]
Around = Callable[[str], AbstractContextManager[Any]]  # holds each run of the named candidate, and is not timed
_CLEAR_RATIO, _CLEAR_SECONDS, _CLEAR_ROUNDS = 1.03, 1e-4, 5  # a clear loss has to show in every round


class Race(dict[str, list[float]]):
    """Each candidate's seconds, round by round."""

    @property
    def best(self) -> dict[str, float]:
        """Noise only ever adds time, so choices go by the least."""
        return {name: min(times) for name, times in self.items()}

    @property
    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.items()}


def race(
    candidates: Mapping[str, Run],
    device: torch.device,
    rounds: int,
    around: Around = nullcontext,
    until: Callable[[Race], bool] = lambda times: False,
) -> Race:
    """The candidates must be warmed up. Each round starts with another of them."""
    times, names = Race({name: [] for name in candidates}), list(candidates)
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            with around(name):
                times[name].append(seconds_of(candidates[name], device))
        if until(times):
            break
    return times


def winner(seconds: Mapping[str, float], incumbent: str, margin: float = 1.0) -> str:
    """The incumbent, unless another candidate is more than `margin` times as fast."""
    fastest = min(seconds, key=seconds.__getitem__)
    return incumbent if incumbent in seconds and seconds[incumbent] <= margin * seconds[fastest] else fastest


def clear_loss(old: Run, new: Run, device: torch.device, around: Around) -> str | None:
    """Both times in words, if `new` is slower beyond doubt. Where it is not, one round usually settles that."""

    def holds_up(times: Race) -> bool:
        before, after = times.best.values()
        return after < max(_CLEAR_RATIO * before, before + _CLEAR_SECONDS)

    times = race({"old": old, "new": new}, device, _CLEAR_ROUNDS, around, until=holds_up)
    before, after = times.best.values()
    return None if holds_up(times) else f"{after * 1e3:.1f} ms a call, against {before * 1e3:.1f} ms"


def seconds_of(run: Run, device: torch.device) -> float:
    wait_for(device)
    start = time.perf_counter()
    run()
    wait_for(device)
    return time.perf_counter() - start


def wait_for(device: torch.device) -> None:
    """It need not be the current device. There is only one of Apple's, whose wait takes no argument."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize() if device.type == "mps" else synchronize(device)


def device_of(values: Iterable[Any]) -> torch.device:
    """An accelerator wins over the CPU, since a model on one may still be handed CPU scalars."""
    devices = (x.device for x in values if isinstance(x, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
