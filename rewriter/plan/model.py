"""The Plans of a whole model, with the regions that run them, and their JSON."""

import json
from dataclasses import asdict, dataclass, field

from rewriter.errors import RewriteError
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import Compile, Plan
from rewriter.plan.precision import Budget, LinearPrecision

VERSION = 1


@dataclass(frozen=True)
class Part:
    """A region, or a submodule that is none."""

    path: str
    is_block: bool = False
    runs: list[list[int]] = field(default_factory=list)  # the graphs that each kind of call runs; the latest comes last
    fallbacks: list[Fallback] = field(default_factory=list)
    has_fallen_back: bool = False  # it was to be rewritten, and runs as written now
    untouched: Fallback | None = None  # why it runs as written by design
    compiles: list[Compile] = field(default_factory=list)

    @property
    def graph_break(self) -> Fallback | None:
        return next((why for why in self.fallbacks if why.kind == Kind.BREAK), None)


@dataclass(frozen=True)
class ModelPlan:
    name: str
    platform: str
    chip: str
    versions: dict[str, str]
    assumptions: list[str]
    graphs: list[Plan]
    parts: list[Part]
    precision: list[LinearPrecision] = field(default_factory=list)  # by whole path
    budget: Budget | None = None
    hardware: str = ""

    def runs_of(self, part: Part) -> list[list[Plan]]:
        return [[self.graphs[index] for index in run] for run in part.runs]

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "ModelPlan":
        import cattrs  # here, so that `optimize` does not pay for the import

        data = json.loads(text)
        if data.get("version") != VERSION:
            raise RewriteError(f"the plan has version {data.get('version')}, and this rewriter reads {VERSION}")
        return cattrs.structure(data, cls)
