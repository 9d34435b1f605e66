"""Replaces each alias of an operator, such as `concat` or `swapaxes`, with its canonical name."""

from rewriter.extend import Unit, aten

_ALIASES = {
    aten.add.Scalar: aten.add.Tensor,
    aten.add_.Scalar: aten.add_.Tensor,
    aten.concat.default: aten.cat.default,
    aten.concatenate.default: aten.cat.default,
    aten.div.Scalar: aten.div.Tensor,
    aten.divide.Scalar: aten.div.Tensor,
    aten.divide.Tensor: aten.div.Tensor,
    aten.linalg_matmul.default: aten.matmul.default,
    aten.mul.Scalar: aten.mul.Tensor,
    aten.multiply.Scalar: aten.mul.Tensor,
    aten.multiply.Tensor: aten.mul.Tensor,
    aten.negative.default: aten.neg.default,
    aten.special_erf.default: aten.erf.default,
    aten.special_expit.default: aten.sigmoid.default,
    aten.special_softmax.default: aten.softmax.int,
    aten.subtract.Tensor: aten.sub.Tensor,
    aten.swapaxes.default: aten.transpose.int,
    aten.swapdims.default: aten.transpose.int,
    aten.true_divide.Scalar: aten.div.Tensor,
    aten.true_divide.Tensor: aten.div.Tensor,
}


def aliases(unit: Unit) -> None:
    for node in unit.graph.nodes:
        if node.target in _ALIASES:
            node.target = _ALIASES[node.target]
