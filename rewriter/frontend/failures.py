"""Failures to capture: how they are told, and how sixty like blocks find out about one only once."""

from collections.abc import Hashable

from rewriter._torch import pytree
from rewriter._torch.dynamo import GRAPH_BREAKS
from rewriter._torch.frames import Frame
from rewriter._torch.limits import MAX_LOOP_STEPS, MAX_NODES, Limit
from rewriter.errors import summary
from rewriter.frontend.call import Call, sizes_of
from rewriter.plan.fallback import Fallback, Kind

OTHER_TOOL = Fallback(Kind.TRACED, "another tool is recording the model, and gets the original code")
SETS_DATA = Fallback(
    Kind.CAPTURE, "it assigns to a tensor's `data`, which a graph cannot do for every tensor; it runs as written"
)
SLIVER = Fallback(
    Kind.NO_GAIN, "a tile that is one row or column wide would need graphs of its own, and runs as written"
)
_LIMITS = {
    Limit.STEPS: (
        f"a loop runs more than {MAX_LOOP_STEPS} steps, too many to trace, so the region runs as written; "
        "if the loop is gated linear attention, call rewriter.ops.gated_linear_attention instead"
    ),
    Limit.NODES: f"it makes more than {MAX_NODES:,} calls, too many to rewrite, so the region runs as written",
}
# Advice for breaks in libraries' code, by the function that holds them.
_REMEDIES = {
    "_maybe_modify_attn_mask_npu": (
        "diffusers' _native_npu backend reads the mask's values, which also waits for the device in every block. Call "
        'set_attention_backend("native") on the model: rewriter then makes the same vendor call, with no break'
    )
}


class Refused(Exception):
    """The region cannot run as one graph. Nothing has run."""

    def __init__(self, why: Fallback) -> None:
        super().__init__(why.reason)
        self.why = why


class TracedAhead(Exception):
    """The graph is there for the next call. Nothing has run."""


def as_fallback(error: Exception, limit: Limit | None, in_pieces: bool) -> Fallback:
    if limit:
        return Fallback(Kind.CAPTURE, _LIMITS[limit])
    frames, error = getattr(error, "real_stack", None), getattr(error, "inner_exception", error)  # a backend's
    if isinstance(error, Refused):
        return error.why
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    if in_pieces:
        return Fallback(
            Kind.CAPTURE, f"a piece of it cannot be captured{where} ({summary(error)}), and runs as written"
        )
    what = f"it cannot be captured as one graph{where} ({summary(error)})"
    if not isinstance(error, GRAPH_BREAKS):
        return Fallback(Kind.CAPTURE, f"{what}; it runs as written")
    remedy = f". {_REMEDIES[frames[-1].name]}" if frames and frames[-1].name in _REMEDIES else ""
    return Fallback(Kind.BREAK, f"{what}; no rewrite spans the break{remedy}")


class Failures:
    """A wrong guess here costs speed and never a result: the call runs in pieces, or as written."""

    def __init__(self) -> None:
        self._of_regions: dict[Hashable, Fallback] = {}
        self._of_pieces: dict[Hashable, Fallback] = {}  # by their code

    def known(self, call: Call, frame: Frame) -> Fallback | None:
        if call.in_pieces:
            return self._of_pieces.get(frame.code)
        if not self._of_regions:
            return None
        alike = call.signature()
        return self._of_regions.get(alike) or self._of_regions.get((alike, _extent(call)))

    def key(self, call: Call, frame: Frame, limit: Limit | None) -> Hashable:
        """Taken before the call runs, which may change the module."""
        if call.in_pieces:
            return frame.code
        alike = call.signature()
        return (alike, _extent(call)) if limit else alike  # a shorter input may be within it

    def remember(self, key: Hashable, why: Fallback) -> None:
        """Only once the call has ended well. With wrong arguments it raises the model's own error instead."""
        (self._of_regions if isinstance(key, tuple) else self._of_pieces)[key] = why


def _extent(call: Call) -> Hashable:
    """All that the length of a loop is likely to follow from."""
    numbers = (x for x in pytree.tree_leaves((call.args, call.kwargs)) if isinstance(x, int))
    return sizes_of(call.args, call.kwargs), tuple(numbers)
