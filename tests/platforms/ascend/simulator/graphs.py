"""ACL graphs. A replay repeats the recorded operators on the recorded memory, whatever that holds by then."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from . import launches


class NPUGraph(TorchDispatchMode):
    """Unlike the real one, it also does the work while it records it."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Any] = []

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        self.__enter__()

    def capture_end(self) -> None:
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("the host cannot wait for a stream that is being captured")
        results = operator(*args, **(kwargs or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self._calls.append((operator, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, results))))
        return results

    def replay(self) -> None:
        before = launches.copy()
        for operator, args, kwargs, results in self._calls:
            for kept, new in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(kept, Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)
        launches.clear()
        launches.update({**before, "aclmdlRIExecuteAsync": before["aclmdlRIExecuteAsync"] + 1})


def install() -> None:
    torch.npu.NPUGraph = NPUGraph
