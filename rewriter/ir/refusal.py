"""How a rule, a guard or a kernel says no."""

from torch import SymBool
from torch.fx import Node


class Refusal(Exception):
    """Refusing is always safe. The reason is a sentence for the report; the node gives it a source line."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.node = node


class Unlike(Refusal):
    """The code is right as it is, such as the erf form of GELU, so the report gives no advice to change it."""


class Missing(Refusal):
    """A kernel cannot be had on this machine at all."""


class Unsound(Refusal):
    """A kernel was tried, and failed or was wrong."""


class NoGain(Refusal):
    """A kernel could run the site, and is passed over for speed alone."""


def require(condition: object, reason: str, node: Node | None = None) -> None:
    if not condition:
        raise Refusal(reason, node)


def require_not_false(answer: object) -> None:
    """A check is meant to call `require`. One that returns its verdict instead must not pass for a yes."""
    require(not isinstance(answer, bool | SymBool) or answer, "its check returned False")
