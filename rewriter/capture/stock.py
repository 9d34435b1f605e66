"""The stored traces that one model can draw on: those of a file that was loaded, and those in the cache."""

import os
import pickle
from collections.abc import Hashable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from rewriter.capture import causes
from rewriter.capture.backend import note_run, run_graph
from rewriter.capture.call import Call, current_call
from rewriter.capture.progress import log
from rewriter.errors import summary
from rewriter.measure.check import Compiled
from rewriter.options import Options
from rewriter.plan.cache import digest, shelve, shelved
from rewriter.platforms.platform import Platform
from rewriter.store.fingerprint import Fingerprints, Unstorable
from rewriter.store.graph import StoredGraph
from rewriter.store.requirements import Requirements, requirements
from rewriter.store.trace import Conditions, StoredTrace, homes_of
from rewriter.torch_internals.frames import Frame, Scope
from rewriter.torch_internals.guards import CAN_STORE

FILE, CACHE = "file", "cache"
_SHELF = "graph"
_LASTING = ("slower", "dtype", "aliases")  # other fallbacks are of a fault or a lack that may have been mended since


@dataclass(eq=False)
class Entry:
    """One trace of a whole region."""

    frame: Frame
    name: str
    weights: Hashable  # of the region that it was made for
    trainable: Hashable
    graph: Compiled | None = None
    conditions: Conditions | str = "it has no operation on tensors"  # or why there are none
    stored: StoredTrace | None = None  # if that is where it came from
    record: Any = None  # Dynamo's, of a stored trace's guards
    origin: str = ""

    def as_stored(self) -> StoredTrace:
        if self.stored:
            return self.stored
        if isinstance(self.conditions, str):
            raise Unstorable(self.conditions)
        try:
            graph = StoredGraph.of(self.graph) if self.graph else None
            return StoredTrace.of(self.conditions, self.frame, graph, self.name)
        except Unstorable:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, NotImplementedError) else summary(error)
            raise Unstorable(f"its compiled code cannot be stored: {reason}") from error


class Stock:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.loaded: dict[type, list[StoredTrace]] = {}  # by the class of their region
        self.is_from_a_file = False
        self._shelves: dict[str, list[StoredTrace]] = {}
        self._graphs: dict[str, Compiled] = {}
        self._needs: dict[str, Requirements] = {}

    @property
    def why_not_storable(self) -> str:
        if not CAN_STORE:
            return "that needs torch 2.13 or later"
        if callable(self._options.backend):
            return "the backend is a function of yours, and what it returns is not known"
        return "" if self._options.is_for_real else "the graphs are only looked at"

    def needs(self, platform: Platform) -> Requirements:
        """As they were before the first compile, in which a user's rule may have changed its own state."""
        if platform.name not in self._needs:
            self._needs[platform.name] = requirements(self._options, platform)
        return self._needs[platform.name]

    def restore(self, call: Call, scope: Scope, in_use: set[str], reasons: list[str]) -> Iterator[Entry]:
        """Those whose facts hold in this call; their guards may still refuse it. The others add to `reasons`."""
        from_file = [(x, FILE) for x in self.loaded.get(type(call.module), ())]
        describe, homes = Fingerprints(), None
        for stored, origin in (*from_file, *((x, CACHE) for x in self._shelf(call))):
            if stored.name in in_use:
                continue
            try:
                namespace = stored.namespace(homes := homes or homes_of(call.module))
                if difference := stored.difference(scope, namespace, describe):
                    cause = causes.of_difference(difference, call.parameters())
                    log.debug("%s: a graph in the %s does not fit: %s", call.title, origin, cause)
                    reasons += [cause] * (origin == FILE)
                    continue
                graph = self.graph(stored.graph, origin) if stored.graph else None
                frame, record = stored.restored(scope, namespace, graph and partial(run_graph, graph, (), None))
            except Exception as error:
                reasons.append(f"its stored code could not be set up: {summary(error)}")
                log.info("%s: %s", call.title, reasons[-1])
                continue
            if graph and not graph.rewrite:
                frame.run = partial(_as_written, graph)
            in_use.add(stored.name)
            yield Entry(
                frame, stored.name, call.weights, call.trainable, graph, stored.conditions, stored, record, origin
            )

    def graph(self, stored: StoredGraph, origin: str) -> Compiled:
        if stored.name not in self._graphs:
            self._graphs[stored.name] = stored.restored(self._options.checks, may_grow=origin == CACHE)
        return self._graphs[stored.name]

    def keep(self, call: Call, entry: Entry) -> None:
        """Called after the entry has run, and so has passed its check."""
        if not (key := self._key(call)) or entry.stored or not entry.graph:
            return
        if all(fallback.kind in _LASTING for fallback in entry.graph.plan.fallbacks):
            try:
                shelve(_SHELF, key, entry.name, pickle.dumps(entry.as_stored()))
            except Unstorable as error:
                log.info("%s is not cached: %s", call.title, error)
                call.not_stored = str(error)

    def discard(self, call: Call, entry: Entry) -> None:
        for shelf in (*self.loaded.values(), *self._shelves.values()):
            shelf[:] = [x for x in shelf if x.name != entry.name]
        if key := self._key(call):
            shelve(_SHELF, key, entry.name, None)

    def _shelf(self, call: Call) -> list[StoredTrace]:
        if not (key := self._key(call)):
            return []
        if key not in self._shelves:
            found: list[StoredTrace] = []
            for pickled in shelved(_SHELF, key):
                with suppress(Exception):
                    found.append(pickle.loads(pickled))
            self._shelves[key] = sorted(found, key=lambda x: x.graph.size if x.graph else 0)
        return self._shelves[key]

    def _key(self, call: Call) -> str | None:
        if self.why_not_storable or os.environ.get("REWRITER_CACHE_GRAPHS") == "0":
            return None
        if call.cache_key is None:
            platform = self._options.platform_for(call.tensors())
            try:
                region = Fingerprints()(type(call.module)), call.weights, call.needs_a_match, call.is_repeated
                call.cache_key = digest(self.needs(platform), platform.fingerprint(self._options.target), region)
            except Unstorable as error:
                call.cache_key, call.not_stored = "", str(error)
        return call.cache_key


def _as_written(graph: Compiled, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any], picked: Any) -> Any:
    """A graph with no rewrite is stored without code."""
    call = current_call.get()
    note_run(call, graph, [])
    if call.step:
        call.step.forget()
    with call.step.recorded() if call.step and call.step.recording else nullcontext():
        return forward(*args, **kwargs)
