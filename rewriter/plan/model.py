"""The Plans of a whole model, with the regions that run them."""

from dataclasses import dataclass, field, replace

from rewriter.plan.calibration import Calibration
from rewriter.plan.calls import Calls
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import Collective, Compile, Plan
from rewriter.plan.precision import Budget, LinearPrecision


@dataclass(frozen=True)
class Part:
    """A region, or a submodule that is none."""

    path: str
    is_block: bool = False
    runs: list[tuple[Plan, ...]] = field(default_factory=list)  # the graphs of each of its calls in the model's latest
    fallbacks: list[Fallback] = field(default_factory=list)
    has_fallen_back: bool = False  # it was to be rewritten, and runs as written now
    untouched: Fallback | None = None  # why it runs as written by design
    compiles: list[Compile] = field(default_factory=list)
    searched: list[Plan] = field(default_factory=list)  # for each recorded call: the sites that no one graph holds

    @property
    def graphs(self) -> list[Plan]:
        return [graph for run in self.runs for graph in run]

    @property
    def graph_break(self) -> Fallback | None:
        return next((why for why in self.fallbacks if why.kind == Kind.BREAK), None)

    def placed(self, why: Fallback) -> Fallback:
        return replace(why, module=self.path, advice=why.advice or why.kind.advice)


@dataclass(frozen=True)
class ModelPlan:
    name: str
    platform: str
    chip: str
    versions: dict[str, str]
    assumptions: list[str]
    parts: list[Part]
    precision: list[LinearPrecision] = field(default_factory=list)  # by whole path
    budget: Budget | None = None
    hardware: str = ""
    calibration: Calibration | None = None
    calls: Calls = field(default_factory=Calls)
    ranks: int = 1
    gathers: list[Collective] = field(default_factory=list)  # between the blocks
