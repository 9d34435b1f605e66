"""Why code runs without some or all of what `optimize` would do to it."""

import re
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import lru_cache

MOST_CAUSES = 64  # that are told apart; a server that lives for weeks could meet any number
# What differs between the calls and the regions that have one cause: figures, values, and which tensor showed it first.
_PARTICULARS = re.compile(
    r"(?<= of )\S+(?= was )|(?<=no longer ).*|(?<=\.)[\w-]+(?=\.(?:weight|bias)\b)"
    r"|(?<!axis )(?<![a-zA-Z\d:])\d+(?:\.\d+)?(?:e[-+]?\d+)?"
)


class Trait(Flag):
    NONE = 0
    FAULT = auto()  # something has gone wrong, so `strict` raises; the others cost only speed, or are ruled out
    LOSS = auto()  # `--expect` fails if it is new; the others pass with the process, or show as lost kernels
    LASTING = auto()  # it would come again, so the graph may be cached; a fault or a lack may have been mended
    QUIET = auto()  # all is as fast as it can be, so there is no warning
    PASSING = auto()  # it is about one process's calls, so a saved file leaves it out


_FAULT = Trait.FAULT | Trait.LOSS
_VERIFY = "Run `rewriter verify` to see the faulty site."


class Kind(str, Enum):
    """Each is the string that a report gives. Without advice, the reason itself says what to do."""

    traits: Trait
    advice: str

    def __new__(cls, text: str, traits: Trait = Trait.NONE, advice: str = "") -> "Kind":
        kind = str.__new__(cls, text)
        kind._value_, kind.traits, kind.advice = text, traits, advice
        return kind

    __str__, __repr__, __format__ = str.__str__, str.__repr__, str.__format__  # type: ignore[assignment]

    # The region could not be traced or compiled.
    BREAK = "graph break", _FAULT, "Move the line that breaks the graph out of the block, or keep its value a tensor."
    CAPTURE = "capture", _FAULT, "Give `regions=` the parts of such a region that can be captured."
    COMPILE = "compile", _FAULT, 'Run `rewriter doctor`, and try `backend="eager"`, which keeps the rewrites.'
    RECOMPILES = (
        "recompiles",
        _FAULT | Trait.PASSING,
        "Raise `max_compiles`, or keep what changes from call to call in tensors.",
    )
    REPLACED = "replaced", _FAULT

    # A check failed, and this was left out. After CHECK, no one thing was at fault.
    PASS = "pass", _FAULT, _VERIFY
    RULE = "rule", _FAULT, _VERIFY
    KERNEL = "kernel", _FAULT, _VERIFY
    BACKEND = "backend", _FAULT, _VERIFY
    CHECK = "check", _FAULT, _VERIFY

    # The call or the machine rules something out.
    GRADIENTS = "gradients", Trait.LOSS | Trait.PASSING
    TRACED = "traced", Trait.LOSS | Trait.PASSING
    ALIASES = "aliases", Trait.LOSS | Trait.LASTING
    CHOICE = "choice", Trait.LOSS
    NO_KERNEL = "no kernel", Trait.LOSS | Trait.LASTING
    WHOLE = "whole", Trait.LOSS | Trait.LASTING
    PLATFORM = "platform", Trait.FAULT
    DTYPE = "dtype", _FAULT | Trait.LASTING
    PRECISION = "precision", Trait.LOSS, "Raise `max_error`; in half precision, the roundings alone can use it up."
    UNCALIBRATED = (
        "not calibrated",
        Trait.LOSS | Trait.PASSING,
        "Give `calibrate` each kind of request, with the weights that are served.",
    )

    # It costs time, and changes no result.
    SLOWER = "slower", Trait.LASTING
    NO_TOKENS = "no tokens", Trait.LASTING | Trait.QUIET
    NO_GAIN = "no gain", Trait.LASTING | Trait.QUIET
    TUNING = "tuning", Trait.LOSS
    REPLAY = "replay", Trait.LOSS
    SLOWER_REPLAY = "slower replay"
    LATE = "late", Trait.PASSING, "Make this call before `save`, or in the script of `rewriter build`."
    STALE = "stale", Trait.PASSING

    # It runs as written by design.
    GLUE = "glue"
    NO_MATCH = "no match"
    NO_GRAPH = "no graph"
    NOT_CALLED = "not called"
    NOT_CHOSEN = "not chosen"
    SEPARATE = "separate"


@dataclass(frozen=True)
class Fallback:
    kind: Kind
    reason: str
    module: str = ""  # these two are filled in for a report
    component: str = ""
    advice: str = ""  # instead of its kind's

    @property
    def cause(self) -> tuple[Kind, str]:
        """Fallbacks with one cause are warned of, and counted, together."""
        return self.kind, _in_general(self.reason)


@lru_cache(maxsize=4 * MOST_CAUSES)
def _in_general(reason: str) -> str:
    return _PARTICULARS.sub("#", reason)


class Reporting:
    """Compiled code that finds out more as it runs. It is given its Plan's list of fallbacks."""

    fallbacks: list[Fallback] | None = None

    def tell(self, fallback: Fallback) -> None:
        if self.fallbacks is not None and all(known.kind != fallback.kind for known in self.fallbacks):
            self.fallbacks.append(fallback)
