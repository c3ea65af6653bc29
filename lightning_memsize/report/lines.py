"""Styled lines, and printing them. Everything goes through `literal`, so rich never reads a user's text as markup."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

WIDTH = 80
Cell = str | Text


def printable(text: str) -> str:
    """Spell out control characters, which would otherwise move the cursor or break a row in two."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def literal(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style))


def paragraph(text: str, first: str = "", rest: str = "", style: str = "") -> list[Text]:
    """Wrap at spaces only, so that paths and settings can be copied."""
    wrapper = textwrap.TextWrapper(
        WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
    return [literal(line, style) for line in wrapper.wrap(printable(" ".join(text.split())))]


def table(rows: Sequence[Sequence[Cell]], align: str, gap: int = 2) -> list[Text]:
    """Columns as wide as their contents, each aligned by a ``<`` or ``>`` in `align`.

    rich's own Table is not used, as it fits the console by cutting or folding names and figures.
    """
    cells = [[literal(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = []
        for cell, width, side in zip(row, widths, align, strict=True):
            padding = " " * (width - cell_len(cell.plain))
            padded.append(Text.assemble(cell, padding) if side == "<" else Text.assemble(padding, cell))
        lines.append(Text(" " * gap).join(padded))
    return lines


def header(*titles: str) -> list[Text]:
    return [literal(title, "bold") for title in titles]


def join_sections(sections: Iterable[list[Text]]) -> list[Text]:
    """The sections that have any lines, a blank line apart."""
    lines = [line for section in sections if section for line in (Text(), *section)][1:]
    for line in lines:
        line.rstrip()
    return lines


def write(lines: Iterable[Text]) -> None:
    """Print to the current stdout: in colour on a terminal, and as plain lines anywhere else."""
    stream = sys.stdout
    if stream is None:
        return
    # A stream that tees to a log often has only `write` and `flush`.
    encoding = getattr(stream, "encoding", None) or "utf-8"
    terminal = hasattr(stream, "isatty") and stream.isatty()
    text = Text()
    for line in lines:
        encodable = line.plain.encode(encoding, "backslashreplace").decode(encoding)
        text.append(line if encodable == line.plain else encodable).append("\n")
    console = Console(file=stream, force_terminal=terminal, force_jupyter=False)
    # Left to write it itself, rich would end the process on a broken pipe.
    with console.capture() as captured:
        console.print(text, soft_wrap=True, end="")
    try:
        stream.write(captured.get())
        stream.flush()
    except BrokenPipeError:
        # Our text stays in the buffer, where it would fail again at exit and change the exit status.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
