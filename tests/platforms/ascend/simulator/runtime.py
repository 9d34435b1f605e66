"""Listens to runtime.c: counts what reaches the device, and fails what must not pass."""

import atexit
import ctypes
import threading

from . import failing, failing_late, launches, waits

_COMPUTE, _COPY, _WAIT = range(3)


class _Thread(threading.local):
    has_arithmetic = False  # device.py will fill in the results of what is launched now
    failure: str | None = None  # for device.py to raise: under its wrappers, torch_npu's own error would lose the GIL


thread = _Thread()


class _Queue:
    """As torch_npu's task queue: after a failure the next launch or wait raises, once, and later work is dropped."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.has_ended, self.error = False, None
        self.has_hung = False  # something has waited for an event, which on a real device would never come


queue = _Queue()


def _refusal(event: int, name: str) -> str | None:
    if queue.has_ended:
        error, queue.error = queue.error, None
        queue.has_hung |= name == "aclrtSynchronizeEvent" and not error
        return error
    if name in failing_late:
        queue.has_ended, queue.error = True, f"The Inner error is reported as above: {name} failed (simulated)"
        return None
    if name in failing:
        return f"{name} is not in this CANN (simulated)"
    if event == _COMPUTE and not thread.has_arithmetic:
        return f"the simulator has no arithmetic for the operator that launches {name}"
    return None


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_char), ctypes.c_size_t)
def _listener(event: int, name: bytes, reason: ctypes.c_char_p, room: int) -> bool:
    refusal = _refusal(event, name.decode())
    if refusal and thread.has_arithmetic:
        thread.failure = refusal
        return False
    if refusal:
        text = refusal.encode()[: room - 1] + b"\0"
        ctypes.memmove(reason, text, len(text))
        return True
    (waits if event == _WAIT else launches)[name.decode()] += 1
    return False


def listen() -> None:
    runtime = ctypes.CDLL("libascendcl.so")
    runtime.simulator_listen(_listener)
    atexit.register(runtime.simulator_listen, None)  # torch_npu still waits for the device after Python has gone
