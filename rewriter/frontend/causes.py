"""Says in the words of the model's own code why a call does not fit an earlier trace."""

import re
from collections.abc import Sequence

from rewriter.frontend import patches

_SENTENCES = [
    (f"({patches.CAUSE})", r"\1"),
    (r"___check_type_id\((.+), \d+\).*", r"\1 is of another class"),
    (r"___check_obj_id\((.+), \d+\).*", r"\1 is another object"),
    (r"expected type of '(.+?)' to be a tensor.*", r"\1 is no longer a tensor"),
    (r"GLOBAL_STATE changed: (.+)", r"a setting of torch's has changed: \1"),
    (r"tensor '(.+)' size mismatch at index (\d+)\. expected (.+), actual (.+)", r"axis \2 of \1 was \3, and is \4"),
    (r"tensor '(.+)' (.+?) mismatch.*?\. expected (.+), actual (.+)", r"the \2 of \1 was \3, and is \4"),
    (r"list\(dict\.keys\((.+)\)\) == (.+)", r"the keys of \1 are no longer \2"),
    (r"len\((.+)\) (?:==|!=) (\d+)", r"the length of \1 is no longer \2"),
    (r"KeyError on (.+)", r"\1 is missing"),
    (r"(\S+) (?:==|is) (\S+|'[^']*')", r"\1 is no longer \2"),
    (r"(.+)", r"`\1` no longer holds"),
]


def of_guard(failed: str, parameters: Sequence[str]) -> str:
    """`failed` is Dynamo's text for a guard."""
    text = re.sub(r"^[\d/]+: |\s+(#|\(HINT).*|\. Guard failed on.*", "", failed.strip().partition("\n")[0])
    text = _as_written(text, parameters)
    for pattern, sentence in _SENTENCES:
        if match := re.fullmatch(pattern, text):
            return match.expand(sentence)
    return "its earlier graph was dropped"


def _as_written(text: str, parameters: Sequence[str]) -> str:
    def parameter(match: re.Match[str]) -> str:
        return parameters[int(match[1])] if int(match[1]) < len(parameters) else f"args[{match[1]}]"

    text = re.sub(r"(?:L\['args'\]|\bargs)\[(\d+)\]", parameter, text)
    text = re.sub(r"(?:L\['kwargs'\]|\bkwargs|\bL)\['(\w+)'\]", r"\1", text)
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
    text = re.sub(r"G\['__import_(?:_rewriter_source_\d+|__main__)'\]\.", "", text)
    return re.sub(r"G\['__import_(\w+)'\]", lambda match: match[1].replace("_dot_", "."), text)
