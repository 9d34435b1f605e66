"""Turns a causal 3D convolution of a single frame into a 2D convolution.

A video VAE that decodes a picture spends most of its work on padding. Only one plane of the weight meets the frame.
"""

from contextlib import suppress

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from rewriter.extend import Memory, Refusal, Unit, arguments, aten, is_tensor, replace, require, value


def _to_conv2d(conv: Node, pad: Node, memory: Memory) -> None:
    given, padding = arguments(conv), arguments(pad)
    x, widths = padding["self"], list(padding["pad"])
    is_zeros = padding["mode"] == "constant" and not padding["value"]
    require(is_zeros and len(widths) == 6 and all(type(n) is int and n >= 0 for n in widths), "it pads otherwise")
    left, right, top, bottom, front, back = widths
    require(value(x).dim() == 5 and isinstance(frames := value(x).size(2), int) and frames == 1, "it is a video")
    require(value(given["weight"]).size(2) == front + 1 + back, "the result has several frames")
    stride, own_padding, dilation = (
        list(given[name]) * (3 // len(given[name])) for name in ("stride", "padding", "dilation")
    )
    require((left, top) == (right, bottom) and not any(own_padding) and dilation[0] == 1, "taps differ")
    require(not memory.writes_to([x, pad]), "its input is written to")

    def in_2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        plane = weight[:, :, front]
        others = [x for x in (weight[:, :, :front], weight[:, :, front + 1 :]) if x.size(2)]
        for planes in others:  # zero times a weight that is not finite is NaN
            nothing = (planes * 0).sum((1, 2, 3, 4), dtype=weight.dtype)
            bias = nothing if bias is None else bias + nothing
        return F.conv2d(x.squeeze(2), plane, bias, stride[1:], [top, left], dilation[1:], given["groups"]).unsqueeze(2)

    replace(conv, in_2d, x, given["weight"], given["bias"])


def drop_padded_taps(unit: Unit) -> None:
    memory = Memory(unit.graph)
    for conv in unit.graph.find_nodes(op="call_function", target=aten.conv3d.default):
        if is_tensor(pad := conv.args[0]) and pad.target == aten.pad.default:
            with suppress(Refusal):
                _to_conv2d(conv, pad, memory)
