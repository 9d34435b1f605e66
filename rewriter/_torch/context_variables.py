"""Lets a trace read a ContextVar, as transformers' hooks do inside each layer. Before torch 2.16 that is a break."""

from contextlib import suppress
from contextvars import ContextVar
from traceback import walk_tb
from types import ModuleType
from typing import Any

from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import LambdaVariable, PythonModuleVariable, UserDefinedObjectVariable, VariableTracker

ContextVariables = dict[Any, ContextVar[Any]]  # by their sources


def behind(error: Exception) -> ContextVariables:
    """The one at which a trace has failed, if it has."""
    objects = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
    known = (x for x in objects if type(x) is UserDefinedObjectVariable)
    return {x.source: x.value for x in known if type(x.value) is ContextVar and x.source}


def make_readable(trace: Any, source: Any, variable: ContextVar[Any]) -> None:
    """The trace sees a namespace in its place, whose `get` gives a value that the guards fetch anew for each call."""

    def get(*default: Any) -> VariableTracker:
        with suppress(LookupError):
            if not default:
                install_guard(source.make_guard(GuardBuilder.ID_MATCH))
                fetched = CallFunctionNoArgsSource(AttrSource(source, "get"))
                return VariableTracker.build(trace.root_tx, variable.get(), fetched)
        raise Unsupported("ContextVar.get is called with a default, or on a variable that has no value")

    vars(namespace := ModuleType("context")).update(get=LambdaVariable(get))
    cache, stand_in = trace.variable_tracker_cache, PythonModuleVariable(namespace)
    if isinstance(cache, dict):
        cache[source] = stand_in
    else:  # before torch 2.11
        cache.add(variable, source, stand_in)
