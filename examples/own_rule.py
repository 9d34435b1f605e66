"""A new op, rule and kernel. Run this file, or give it to `rewriter show-matches`, `export` or `verify`."""

import torch
from torch import Tensor

import rewriter
from rewriter.extend import Kernel, Match, Number, Op, Operand, Rule, aten, call, require


@Op
def soft_cap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap


def in_place(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh_().mul_(cap)


class SoftCap(Rule):
    op = soft_cap
    pattern = call(aten.tanh.default, Operand("x") * Number("inverse")) * Number("cap")
    kernels = {"cpu": [Kernel("in_place", soft_cap, in_place)]}  # noqa: RUF012

    def check(self, m: Match) -> None:
        require(abs(m.inverse * m.cap - 1) < 1e-9, "the two constants differ")

    def result(self, m: Match) -> Tensor:
        return soft_cap(m.x, m.cap)


class Head(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return 30 * (super().forward(x) / 30).tanh()


model, example_inputs, rules = Head(8, 8), (50 * torch.randn(4, 8),), [SoftCap]

if __name__ == "__main__":
    with torch.no_grad():
        rewriter.optimize(model, rules=rules)(*example_inputs)
    print(rewriter.report(model))
