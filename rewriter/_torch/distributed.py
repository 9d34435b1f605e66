"""Process groups."""

from typing import Any

import torch


def store_of(group: Any) -> Any:
    """The one through which its ranks have found each other."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)
