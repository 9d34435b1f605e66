"""Graphs as Python to read and diff. Nothing in it depends on the run or on where packages are installed."""

import keyword
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from string import Template

from rewriter.plan.graph import Line, Plan
from rewriter.plan.model import ModelPlan
from rewriter.reports.figures import figures_of
from rewriter.reports.table import printable, short

_IMPORTS = ["import operator", "", "import torch", "", "from rewriter import ops"]
_KERNELS = "from rewriter.platforms import registry  # defines the kernels' operators"


def as_code(plan: ModelPlan, stage: str) -> str:
    lines = [_comment(f"{plan.name}, {stage} by rewriter. Shapes are those of the traced call."), *_IMPORTS]
    if stage == "lowered":
        lines.append(_KERNELS)
    lines += ["", "aten = torch.ops.aten"]
    functions = _Names()
    for figure in figures_of(plan, stage):
        name = functions.fresh(re.sub(r"\.\d+", "", figure.regions[0]) or "model")
        lines += ["", "", _comment(figure.title), *_function(name, figure.plan, figure.after)]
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


def _function(title: str, graph: Plan, lines: Sequence[Line]) -> Iterator[str]:
    pool, used = _Names(), {name for line in lines for name in line.inputs}
    names = {line.name: pool.fresh(_wish(line)) for line in lines}
    yield f"def {title}("
    for line in lines:
        if line.op in ("placeholder", "get_attr") and line.name in used:
            yield f"    {names[line.name]},  {_comment(line.type or 'a constant')}"
    yield "):"
    place = None
    for line in lines:
        code = Template(line.code).substitute(names)
        if line.op == "output":
            yield f"    return {code}"
        elif line.op == "call_function":
            if line.place != place and line.kind != "size":
                place = line.place
                yield f"    {_comment(f'{short(place.source)} {place.module}'.strip())}"
            kernels = [f"kernel: {graph.matches[position].kernel}" for position in line.sites[:1]]
            remark = "; ".join(filter(None, [line.type, *kernels]))
            yield f"    {names[line.name]} = {code}  {_comment(remark) if remark else ''}".rstrip()


def _wish(line: Line) -> str:
    is_nameless = line.op == "placeholder" and line.label == line.name
    return ("size" if line.kind == "size" else "tensor") if is_nameless else line.label
