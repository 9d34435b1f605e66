"""What stands in for the `forward` of a module that calls blocks: it runs that code as it is, as one step."""

from typing import Any

import torch

from rewriter.capture.hook_chain import StandIn
from rewriter.engine.step import in_a_step


class Glue(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.original(*args, **kwargs)
        with in_a_step():
            return self.original(*args, **kwargs)
