"""The names of the parts of a model that can be checkpointed, and the short form in which users read and write them.

A block's name is a submodule's, such as "layers.3.mlp", or stands for some layers of a Sequential, as "features[0:4]"
does. In the short form, "layers.{0..2,7}.mlp" stands for four names.
"""

import re
from collections.abc import Iterable

_SPAN = re.compile(r"(?P<module>.*)\[\s*(?P<start>\d*)\s*:\s*(?P<stop>\d+)\s*\]")
_BRACES = re.compile(r"\{([^{}]*)\}")
_NUMBERS = re.compile(r"\s*(?P<first>\d+)\s*(?:\.\.\s*(?P<last>\d+)\s*)?")
# A whole part of a qualified name that is an index.
_INDEX = re.compile(r"(?:^|(?<=\.))(?:0|[1-9]\d*)(?=$|[.\[])")


def span_name(module_name: str, span: range) -> str:
    """Return the name of some layers of a Sequential."""
    return f"{module_name}[{span.start}:{span.stop}]"


def parse_span(name: str) -> tuple[str, range | None]:
    """Return the name of the module in a block's name, and the positions of its layers unless it is meant whole."""
    match = _SPAN.fullmatch(name)
    if match is None:
        return name, None
    return match["module"], range(int(match["start"] or 0), int(match["stop"]))


def expand(short_name: str) -> list[str]:
    """Return the names that a short form stands for."""
    braces = _BRACES.search(short_name)
    if braces is None:
        return [short_name.strip()]
    names = []
    for part in braces[1].split(","):
        numbers = _NUMBERS.fullmatch(part)
        if numbers is None or int(numbers["last"] or numbers["first"]) < int(numbers["first"]):
            raise ValueError(f"The braces in {short_name!r} must hold numbers or rising ranges, as in {{0..3,7}}.")
        for index in range(int(numbers["first"]), int(numbers["last"] or numbers["first"]) + 1):
            names += expand(f"{short_name[: braces.start()]}{index}{short_name[braces.end() :]}")
    return names


def shorten(names: Iterable[str]) -> list[str]:
    """Return the names in a short form, in which those that differ only in their last index are joined."""
    indices_by_frame: dict[tuple[str, str], list[int]] = {}
    for name in names:
        matches = list(_INDEX.finditer(name))
        if not matches:
            indices_by_frame[name, ""] = []
            continue
        index = matches[-1]
        indices_by_frame.setdefault((name[: index.start()], name[index.end() :]), []).append(int(index[0]))
    return [f"{before}{_as_braces(sorted(indices))}{after}" for (before, after), indices in indices_by_frame.items()]


def _as_braces(indices: list[int]) -> str:
    if len(indices) <= 1:
        return "".join(map(str, indices))
    firsts = [index for index in indices if index - 1 not in indices]
    lasts = [index for index in indices if index + 1 not in indices]
    parts = [str(first) if first == last else f"{first}..{last}" for first, last in zip(firsts, lasts, strict=True)]
    return "{" + ",".join(parts) + "}"
