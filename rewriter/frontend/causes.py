"""Says in the words of the model's own code why a call does not fit an earlier trace."""

import re
from collections.abc import Sequence

from rewriter.frontend import patches

_SIZE = r"([\w.\[\]']+)\.size\(\)\[(\d+)\]"
_SENTENCES = [
    (f"({patches.CAUSE})", r"\1"),
    (r"___check_type_id\((.+), \d+\).*", r"\1 is of another class"),
    (r"___check_obj_id\((.+), \d+\).*", r"\1 is another object"),
    (r"expected type of '(.+?)' to be a tensor.*", r"\1 is no longer a tensor"),
    (r"GLOBAL_STATE changed: (.+)", r"a setting of torch's has changed: \1"),
    (r"tensor '(.+)' size mismatch at index (\d+)\. expected (.+), actual (.+)", r"axis \2 of \1 was \3, and is \4"),
    (r"tensor '(.+)' stride mismatch.*", r"\1 lies otherwise in memory"),
    (r"tensor '(.+)' dispatch key set mismatch.*", r"\1 is on another device, or autocast or inference mode differs"),
    (r"tensor '(.+)' requires_grad mismatch.*", r"whether \1 requires gradients has changed"),
    (r"tensor '(.+)' (.+?) mismatch.*?\. expected (.+), actual (.+)", r"the \2 of \1 was \3, and is \4"),
    (r"Duplicate tensors? found.*", "two of its tensors are now one and the same"),
    (r"list\(dict\.keys\((.+)\)\) == (.+)", r"the keys of \1 are no longer \2"),
    (r"(?:not |len\()?(\S+)\._(?:forward|backward)_(?:pre_)?hooks\b.*", r"the hooks of \1 have changed"),
    (r"len\((.+)\) (?:==|!=) (\d+)", r"the length of \1 is no longer \2"),
    (r"KeyError on (.+)", r"\1 is missing"),
    (r"not ___dict_contains\((.+?), (.+?)(?:\.__dict__)?\)", r"\2 now has \1"),
    (r"___dict_contains\((.+?), (.+?)(?:\.__dict__)?\)", r"\2 has lost \1"),
    (r"not hasattr\((.+), (.+)\)", r"\1 now has \2"),
    (r"hasattr\((.+), (.+)\)", r"\1 has lost \2"),
    (rf"(\d+) <= {_SIZE}", r"axis \3 of \2 was \1 or more, and is less now"),
    (rf"{_SIZE} <= (\d+)", r"axis \2 of \1 was at most \3, and is more now"),
    (rf"{_SIZE} == (\d+)", r"axis \2 of \1 was \3, and is not now"),
    (rf"{_SIZE} == {_SIZE}", r"axis \2 of \1 was as long as axis \4 of \3, and is not now"),
    (r".*?([\w.\[\]']+)\.(?:stride|storage_offset)\(\).*", r"\1 lies otherwise in memory"),
    (rf".*?{_SIZE}.*", r"axis \2 of \1 was of a size that the code treats otherwise"),
    (r"(?!.*___)(\S+) (?:==|is) (\S+|'[^']*')", r"\1 is no longer \2"),
    (r"(\S+) is not None", r"\1 is None now"),
    (r"not ([^\s(]+)", r"\1 is no longer empty"),
    # Any other guard is told by the first variable in it, which is no function and no keyword.
    (r".*?(?<![\w.'])(?!not |in |is |and |or )([a-zA-Z][\w.\[\]']*)(?![\w.\[\]'(]).*", r"\1 has changed"),
    (r".+", "something that its code reads has changed"),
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
