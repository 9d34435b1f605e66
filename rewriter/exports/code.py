"""Graphs as Python to read and diff. Nothing in it depends on the run or on where packages are installed."""

import keyword
import math
import operator
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rewriter.capture.session import Session
from rewriter.engine.nodes import value
from rewriter.engine.op import Op
from rewriter.exports.document import distinct_graphs, kind, label, type_text
from rewriter.review.table import fold, printable, short
from rewriter.torch_internals import OpOverload

_IMPORTS = ["import operator", "", "import torch", "", "from rewriter import ops"]
_KERNELS = "from rewriter.platforms import registry  # defines the kernels' operators"


def as_code(session: Session, stage: str) -> str:
    lines = [
        _comment(f"{type(session.model).__name__}, {stage} by rewriter. Shapes are those of the traced call."),
        *_IMPORTS,
        *[_KERNELS] * (stage == "lowered"),
        "",
        "aten = torch.ops.aten",
    ]
    functions = _Names()
    for graph, regions in distinct_graphs(session, stage).items():
        assert graph.graphs is not None
        lines += ["", "", _comment(", ".join(fold(regions)))]
        lines += _function(functions.fresh(re.sub(r"\.\d+", "", regions[0]) or "model"), graph.graphs[stage])
    return "\n".join(lines) + "\n"


def _comment(text: str) -> str:
    return f"# {printable(text).plain}"


class _Names:
    def __init__(self) -> None:
        self._taken = {"aten", "ops", "operator", "torch", "float", *keyword.kwlist}
        self._uses: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        name = stem = re.sub(r"\W|^(?=\d)", "_", wish, flags=re.ASCII)
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name


def _function(title: str, module: GraphModule) -> Iterator[str]:
    pool = _Names()
    names = {node: pool.fresh(_wish(node)) for node in module.graph.nodes}
    yield f"def {title}("
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr") and node.users:
            yield f"    {names[node]},  {_comment(type_text(value(node)) or 'a constant')}"
    yield "):"
    place = None
    for node in module.graph.nodes:
        if node.op == "output":
            yield f"    return {_expression(node.args[0], names)}"
        elif node.op == "call_function":
            if node.meta["place"] != place and kind(node) != "size":
                place = node.meta["place"]
                yield f"    {_comment(f'{short(place.source)} {place.module}'.strip())}"
            kernels = [f"kernel: {site.kernel}" for site in node.meta.get("sites", ())[:1]]
            remark = "; ".join(filter(None, [type_text(value(node)), *kernels]))
            yield f"    {names[node]} = {_call(node, names)}  {_comment(remark) if remark else ''}".rstrip()


def _wish(node: Node) -> str:
    if node.op == "placeholder":
        return node.meta.get("label") or ("size" if kind(node) == "size" else "tensor")
    return label(node)


def _call(node: Node, names: dict[Node, str]) -> str:
    if node.target is operator.getitem:
        return f"{_expression(node.args[0], names)}[{node.args[1]}]"
    if (op := Op.of(node)) and op.plain.__module__ == "rewriter.ops":
        function = f"ops.{op.name}"
    elif isinstance(node.target, OpOverload):
        function = f"torch.ops.{node.target}".removeprefix("torch.ops." * (node.target.namespace == "aten"))
    else:
        function = f"{node.target.__module__.removeprefix('_')}.{label(node)}"
    keywords = (f"{key}={_expression(arg, names)}" for key, arg in node.kwargs.items())
    return f"{function.removesuffix('.default')}({', '.join([*(_expression(a, names) for a in node.args), *keywords])})"


def _expression(arg: Any, names: dict[Node, str]) -> str:
    if isinstance(arg, Node):
        return names[arg]
    if isinstance(arg, tuple | list):
        return f"[{', '.join(_expression(item, names) for item in arg)}]"
    if isinstance(arg, torch.device):
        return repr(str(arg))
    return f"float('{arg}')" if isinstance(arg, float) and not math.isfinite(arg) else repr(arg)
