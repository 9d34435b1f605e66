"""A pattern for a vendor's operator that a model calls by itself."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from rewriter.extend import Found, Pattern, arguments


@dataclass
class VendorCall(Pattern):
    """A call of an operator, given by name since it exists only once its package is imported. Binds all arguments."""

    names: Collection[str]

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if str(term.target) in self.names:
            bound = {**found.bound, **arguments(term), "operator": term.target, "args": tuple(arguments(term).values())}
            yield Found(bound, found.covered | {term}, found.operands)
