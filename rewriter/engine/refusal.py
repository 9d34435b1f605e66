"""How a rule, a guard or a kernel says no."""

from torch.fx import Node


class Refusal(Exception):
    """Refusing is always safe. The reason is a sentence for the report; the node gives it a source line."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.node = node


class Missing(Refusal):
    """A kernel cannot be had on this machine at all."""


def require(condition: object, reason: str, node: Node | None = None) -> None:
    if not condition:
        raise Refusal(reason, node)
