"""Makes each call of a module that calls blocks one step. Its `forward` stays the user's own."""

import sys
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from rewriter.capture.glue import Recording
from rewriter.engine.step import begin_step, end_step
from rewriter.plan.pickles import saved_as
from rewriter.torch_internals.modules import calling_frame


def mark_steps(module: nn.Module, recording: Recording) -> list[RemovableHandle]:
    return [
        module.register_forward_pre_hook(BeginStep(recording)),
        module.register_forward_hook(EndStep(), always_call=True),
    ]


class BeginStep:
    recording: Recording | None = None  # a copy has none

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def __call__(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            begin_step(calling_frame(sys._getframe()), self.recording)

    def __reduce__(self) -> tuple[Any, ...]:
        return saved_as("begin step")


class EndStep:
    def __call__(self, module: nn.Module, args: Any, result: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            end_step(calling_frame(sys._getframe()), has_failed=result is None)

    def __reduce__(self) -> tuple[Any, ...]:
        return saved_as("end step")
