"""One trace of a region as another process gets it: Dynamo's guards and bytecode, and the graph that they lead to."""

import builtins
import importlib
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import nn

from rewriter.store.facts import CODE, GRADIENTS, PATCHES, PLACE, Difference, Facts, Question, differences, facts_of
from rewriter.store.fingerprint import Fingerprints, Unstorable, version_of
from rewriter.store.graph import StoredGraph
from rewriter.store.pickling import dumps
from rewriter.torch_internals.frames import ENTERS_GLOBALS, Frame, Namespace, Scope
from rewriter.torch_internals.guards import BlankGuards, heeds_gradients, watches

_GRAPH, _BUILTINS = "__compiled_fn", "__builtins"  # how Dynamo's names for these begin


@dataclass(frozen=True)
class Import:
    name: str
    defines: str | None  # a class of the model's. The user's file may have another name in another process.

    def found(self, homes: Mapping[str, str]) -> ModuleType | None:
        if self.defines:
            return sys.modules.get(homes.get(self.defines, ""))
        return importlib.import_module(self.name) if version_of(self.name) else sys.modules.get(self.name)


@dataclass(frozen=True)
class Conditions:
    """When a trace holds. They are taken before its first call, which may change what they are about."""

    facts: Facts
    imports: Mapping[str, Import]
    guards: bytes = field(repr=False)

    @classmethod
    def of(cls, trace: Any, module: nn.Module, scope: Scope, namespace: Namespace) -> "Conditions":
        classes = {home: name for name, home in homes_of(module).items()}
        modules = {alias: x.__name__ for alias, x in namespace.items() if isinstance(x, ModuleType)}
        imports = {alias: Import(name, classes.get(name)) for alias, name in modules.items()}
        return cls(
            facts_of(watches(trace), scope, namespace, heeds_gradients(trace)), imports, dumps(BlankGuards.of(trace))
        )


def homes_of(module: nn.Module) -> dict[str, str]:
    """The modules that define the user's own classes among its parts, by class."""
    kinds = {type(x) for part in module.modules() for x in (part, *vars(part).values())}
    bases = {base for kind in kinds for base in kind.__mro__ if version_of(base.__module__) is None}
    return dict(sorted((base.__qualname__, base.__module__) for base in bases))


@dataclass(frozen=True)
class StoredTrace:
    conditions: Conditions
    names: list[str]  # of all its globals
    frame: bytes = field(repr=False)  # the bytecode, and the globals that are classes or functions
    graph: StoredGraph | None
    name: str
    condition: str

    @classmethod
    def of(cls, conditions: Conditions, frame: Frame, graph: StoredGraph | None, name: str) -> "StoredTrace":
        given = {key: x for key, x in frame.namespace.items() if key in frame.run.__code__.co_names}
        rest = {key: x for key, x in given.items() if not key.startswith((_GRAPH, _BUILTINS, *conditions.imports))}
        for key, x in rest.items():
            if not isinstance(x, type | FunctionType | BuiltinFunctionType):
                raise Unstorable(f"its code holds a {type(x).__name__} object as {key}")
        return cls(conditions, list(frame.namespace), dumps((frame.run.__code__, rest)), graph, name, frame.condition)

    def namespace(self, homes: Mapping[str, str]) -> Namespace:
        found = {alias: module for alias, x in self.conditions.imports.items() if (module := x.found(homes))}
        return ENTERS_GLOBALS | found | {name: vars(builtins) for name in self.names if name.startswith(_BUILTINS)}

    def difference(
        self, scope: Scope, namespace: Namespace, describe: Fingerprints, counts: Callable[[Question], bool] = bool
    ) -> Difference | None:
        facts = {question: x for question, x in self.conditions.facts.items() if counts(question)}
        return next(differences(facts, scope, namespace, describe), None)

    def restored(self, scope: Scope, namespace: Namespace, graph: Any) -> tuple[Frame, Any]:
        """For a call in which there is no `difference`. It comes with Dynamo's record of its guards."""
        code, rest = pickle.loads(self.frame)
        namespace = {**namespace, **rest, **{name: graph for name in self.names if name.startswith(_GRAPH)}}
        guards = pickle.loads(self.conditions.guards)
        frame = Frame(namespace, guards.filled_in(code, scope, namespace), code)
        frame.condition = self.condition
        return frame, guards.state


def is_about_code(question: Question) -> bool:
    return question.aspect == PATCHES or (
        question.aspect == CODE and question.source.startswith(("G[", "L['forward']"))
    )


def is_about_the_model(question: Question) -> bool:
    """Whether it can be asked before there is a call. Weights may still be moved to their device for one."""
    source = question.source.replace("L['args'][0]", "").replace("L['forward']", "")
    return question.aspect not in (PLACE, GRADIENTS) and "L[" not in source
