"""What each of a trace's guards compares with, as text. Where all of that is the same, the guards mean the same."""

from collections.abc import Iterable, Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch

from rewriter.ops.numerics import autocast_dtype
from rewriter.plan.cache import digest
from rewriter.store.fingerprint import Fingerprints, Unstorable, is_literal
from rewriter.torch_internals.frames import Namespace, Scope, value_at
from rewriter.torch_internals.guards import KEY_ORDER, Watch, dispatch_keys

# These guards hold all that they need themselves.
_SELF_CONTAINED = """
    AUTOGRAD_SAVED_TENSORS_HOOKS DEFAULT_DEVICE DETERMINISTIC_ALGORITHMS DICT_CONTAINS DICT_NOT_CONTAINS DUAL_LEVEL
    DUPLICATE_INPUT FUNCTORCH_STACK_MATCH GLOBAL_STATE GRAD_MODE NONE_MATCH NOT_NONE_MATCH NOT_PRESENT_IN_GENERIC_DICT
    SET_CONTAINS SET_NOT_CONTAINS SHAPE_ENV TORCH_FUNCTION_STATE WEAKREF_ALIVE
""".split()  # noqa: SIM905
CODE, VALUE, TYPE, LENGTH, KEYS, PRESENCE, TENSOR, PLACE, GRADIENTS, PATCHES = range(10)
_ASPECTS = {
    **dict.fromkeys(["CLOSURE_MATCH", "FUNCTION_MATCH", "BUILTIN_MATCH", "CLASS_MATCH", "MODULE_MATCH"], (CODE,)),
    **dict.fromkeys(["CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "ID_MATCH"], (VALUE,)),
    **dict.fromkeys(["SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"], (TYPE, LENGTH)),
    **dict.fromkeys(["DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK", KEY_ORDER], (TYPE, KEYS)),
    **dict.fromkeys(_SELF_CONTAINED, ()),
    "TYPE_MATCH": (TYPE,),
    "HASATTR": (PRESENCE,),
    "TENSOR_MATCH": (TENSOR, PLACE),
}
MISSING = "missing"
_KNOWN_BY_CONTENTS = (MethodType, dict, list, tuple, set, torch.Tensor, torch.nn.Module)


class Question(NamedTuple):
    aspect: int
    source: str
    attribute: str


class Difference(NamedTuple):
    source: str
    then: str
    now: str


Facts = Mapping[Question, str]
_ON_PATCHES = Question(PATCHES, "None", "")


def facts_of(watches: Iterable[Watch], scope: Scope, namespace: Namespace, heeds_gradients: bool) -> Facts:
    """Plain values come first, since they tell a block from its like the soonest."""
    describe, questions = Fingerprints(), set[Question]()
    for kind, source, attribute in watches:
        if kind not in _ASPECTS:
            raise Unstorable(f"Dynamo has a guard of the kind {kind} on {source}")
        questions.update(Question(aspect, source, attribute) for aspect in _ASPECTS[kind])
    if heeds_gradients:
        questions |= {x._replace(aspect=GRADIENTS) for x in questions if x.aspect == TENSOR}
    ordered = sorted(questions, key=lambda x: (x.aspect != VALUE, len(x.source), x))
    values = {x: value_at(x.source, scope, namespace) for x in ordered}
    facts = {question: _answer(question, x, describe) for question, x in values.items()}
    return {**facts, **dict(_identities(facts, values)), _ON_PATCHES: _answer(_ON_PATCHES, None, describe)}


def _identities(facts: Facts, values: Mapping[Question, Any]) -> Iterator[tuple[Question, str]]:
    """Two objects with one description, such as two sentinels, may be told apart by `is`."""
    alike: dict[str, list[Question]] = {}
    for question, x in values.items():
        if question.aspect in (CODE, VALUE, TYPE) and not is_literal(x) and not isinstance(x, _KNOWN_BY_CONTENTS):
            for other in (earlier := alike.setdefault(facts[question], [])):
                is_same = x is values[other]
                yield Question(VALUE, f"({question.source} is {other.source})", ""), repr(is_same)
                if is_same:
                    break
            else:
                earlier.append(question)


def differences(facts: Facts, scope: Scope, namespace: Namespace, describe: Fingerprints) -> Iterator[Difference]:
    for question, then in facts.items():
        try:
            now = _answer(question, value_at(question.source, scope, namespace), describe)
        except Unstorable:
            now = "another object"
        except Exception:
            now = MISSING
        if now != then:
            yield Difference("what is patched into torch" if question == _ON_PATCHES else question.source, then, now)


def _answer(question: Question, x: Any, describe: Fingerprints) -> str:
    aspect = question.aspect
    if aspect == TYPE:
        return f"of {describe(type(x))}"
    if aspect == LENGTH:
        return f"{len(x)} long"
    if aspect == KEYS:
        return f"keyed by {describe(list(x))}"
    if aspect == PRESENCE:
        return f"{'with' if hasattr(x, question.attribute) else 'without'} {question.attribute}"
    if aspect == TENSOR:
        if type(x) not in (torch.Tensor, torch.nn.Parameter):
            raise Unstorable(f"it takes a tensor of the class {type(x).__name__}")
        shape = list(x.shape) if isinstance(x, torch.nn.Parameter) else f"of rank {x.dim()}"
        return f"a {x.dtype} {type(x).__name__} {shape}"
    if aspect == PLACE:
        modes = " under inference_mode" * torch.is_inference_mode_enabled() + " under autocast" * bool(
            autocast_dtype(x.device)
        )
        return f"on {x.device}{modes} ({digest(dispatch_keys(x))[:6]})"
    if aspect == GRADIENTS:
        return f"{'with' if x.requires_grad else 'without'} requires_grad"
    if aspect == PATCHES:
        return describe.patches
    return describe(x)
