"""A pass of one's own. Run this file, or give it to `rewriter passes`, `show-matches -v`, `export` or `verify`."""

import torch
from torch import Tensor

import rewriter
from rewriter.extend import Pass, Stage, Unit, aten, replace, value


def expand_cubes(unit: Unit) -> None:
    """Writes cubes as products, for a chip whose `pow` is slow."""
    for node in unit.graph.find_nodes(op="call_function", target=aten.pow.Tensor_Scalar):
        base, exponent = node.args
        if exponent == 3 and value(base).dtype == torch.float32:
            replace(node, lambda x: x * x * x, base)


class Cubic(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) ** 3


model, example_inputs = Cubic(8, 8), (torch.randn(4, 8),)
passes = [Pass("expand_cubes", Stage.FUSE, expand_cubes)]  # after the rules, which know GELU by its cube

if __name__ == "__main__":
    with torch.no_grad():
        rewriter.optimize(model, backend="eager", passes=passes)(*example_inputs)
    print(rewriter.report(model).to_text(verbose=True))
