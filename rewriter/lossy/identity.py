"""Tells whether a model is still the one that a lossy choice was made for."""

from collections.abc import Hashable, Iterable, Iterator
from weakref import ref

import torch
from torch import Tensor, nn

from rewriter._torch.tensors import version
from rewriter.cache.disk import digest
from rewriter.lossy.weights import Slot

_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters")  # where peft's layers keep it


def fingerprint(parameters: Iterable[tuple[str, Tensor]]) -> str:
    """Tells one checkpoint from another, by a few numbers of each tensor."""

    def described(x: Tensor) -> object:
        return x.shape, x.dtype, has_values(x) and x.detach().flatten()[:: 1 + x.numel() // 16].cpu().tolist()

    return digest([(name, described(x)) for name, x in parameters])


def checksum(x: Tensor) -> int:
    """Of all its bits. An integer sum is the same on every device."""
    return int(words(x).sum(dtype=torch.int32)) if has_values(x) else 0


def words(x: Tensor) -> Tensor:
    """Its bits, as flat int32."""
    flat = x.detach().resolve_conj().reshape(-1)
    raw = (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
    if raw.storage_offset() % 4 or len(raw) % 4:
        raw = torch.cat([raw, raw.new_zeros(-len(raw) % 4)])
    return raw.view(torch.int32)


def contents(model: nn.Module) -> str:
    """It reads every weight, so it is for when `edits` or a watch has seen something."""
    return digest([checksum(x) for x in model.parameters()], _adapters(model))


def edits(model: nn.Module) -> Hashable:
    """It changes when a weight is loaded, a module is replaced, or other adapters are switched on."""
    writes = tuple((name, None if x.is_inference() else version(x)) for name, x in model.named_parameters())
    return writes, tuple(map(ref, model.modules())), _adapters(model)


def adapter_weights(model: nn.Module) -> Iterator[Slot]:
    for path, layer in model.named_modules():
        for group in getattr(layer, "adapter_layer_names", ()) if _ADAPTER_STATE[0] in vars(layer) else ():
            for inner, owner in getattr(layer, group).named_modules(prefix=f"{path}.{group}"):
                matrices = (name for name, x in owner.named_parameters(recurse=False) if x.dim() == 2 and x.numel())
                yield from (Slot(f"{inner}.{name}", ref(owner), name) for name in matrices)


def _adapters(model: nn.Module) -> str:
    layers = (vars(part) for part in model.modules() if _ADAPTER_STATE[0] in vars(part))
    return repr([[layer.get(name) for name in _ADAPTER_STATE] for layer in layers])


def has_values(x: Tensor) -> object:
    return type(x) in (nn.Parameter, Tensor) and not x.is_meta and x.layout == torch.strided and x.numel()
