"""Finds another tool's step cache on a model. Its state would go stale over skipped steps."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn

from rewriter.errors import RewriteError

_FLAGS = ("_is_cached", "enable_teacache", "enable_magcache")  # cache-dit's, and those of the authors' own scripts
_HOOKS = (
    "faster_cache",
    "first_block_cache",
    "mag_cache",
    "pyramid_attention_broadcast",
    "sea_cache",
    "taylorseer_cache",
)


def other_cache(model: nn.Module) -> str | None:
    """The mark that a known one has left."""
    if flag := next((name for name in _FLAGS if getattr(model, name, None) is True), None):
        return flag
    hooks = (x for part in model.modules() for x in getattr(vars(part).get("_diffusers_hook"), "hooks", {}).values())
    files = (type(hook).__module__.rpartition(".")[2] for hook in hooks)
    return next((f"diffusers' {name}" for name in files if name in _HOOKS), None)


@contextmanager
def refusing_other_caches(denoisers: Mapping[str, nn.Module]) -> Iterator[None]:
    """An unknown one shows in the calls that are made in here: some of them leave out most of the layers."""
    layers: dict[str, list[int]] = defaultdict(list)  # how many ran in each call

    def begin(name: str, *_: object) -> None:
        layers[name].append(0)

    def count(name: str, *_: object) -> None:
        if layers[name]:
            layers[name][-1] += 1

    with ExitStack() as hooks:
        for name, model in denoisers.items():
            if cache := other_cache(model):
                raise _refusal(name, f"has another step cache ({cache})")
            hooks.enter_context(model.register_forward_pre_hook(partial(begin, name)))
            for layer in (x for x in model.modules() if x is not model and not list(x.children())):
                hooks.enter_context(layer.register_forward_pre_hook(partial(count, name)))
        yield
    for name, counts in layers.items():
        if counts and 2 * min(counts) < max(counts):
            raise _refusal(name, f"ran {min(counts)} of {max(counts)} layers in one call, as with another step cache")


def _refusal(name: str, what: str) -> RewriteError:
    return RewriteError(f"{name or 'the model'} {what}; turn that off, or leave out skip_steps")
