"""Laying text out as styled lines, and printing the lines.

All text goes through `literal`, so rich never reads a user's text as markup.
"""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

WIDTH = 80
"""The number of columns at which paragraphs are wrapped."""
Cell = str | Text


def printable(text: str) -> str:
    """Return the text with control characters escaped, which would otherwise move the cursor or break a row in two."""
    return "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def literal(text: str, style: str = "") -> Text:
    """Return the text in a rich style, with no part of it read as markup."""
    return Text.assemble((printable(text), style))


def paragraph(text: str, first_indent: str = "", later_indent: str = "", style: str = "") -> list[Text]:
    """Return the text wrapped into lines. Lines break only at spaces, so that paths and settings can be copied."""
    wrapper = textwrap.TextWrapper(
        WIDTH,
        initial_indent=first_indent,
        subsequent_indent=later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    single_spaced = " ".join(text.split())
    return [literal(line, style) for line in wrapper.wrap(printable(single_spaced))]


def bullet(text: str) -> list[Text]:
    """Return the text wrapped into lines as one item of a list."""
    return paragraph(text, first_indent="- ", later_indent="  ")


def table(rows: Sequence[Sequence[Cell]], align: str, spacing: int = 2) -> list[Text]:
    """Return a line for each row, in columns that are as wide as their contents.

    `align` has a ``<`` (left) or ``>`` (right) for each column, and `spacing` is the number of spaces between columns.
    rich's own Table is not used, as it fits the console by cutting or folding names and figures.
    """
    text_rows = [list(map(_as_text, row)) for row in rows]
    widths = []
    for column in zip(*text_rows, strict=True):
        widths.append(max(cell_len(cell.plain) for cell in column))

    separator = Text(" " * spacing)
    lines = []
    for row in text_rows:
        padded = [_padded(cell, width, side) for cell, width, side in zip(row, widths, align, strict=True)]
        lines.append(separator.join(padded))
    return lines


def _as_text(cell: Cell) -> Text:
    return literal(cell) if isinstance(cell, str) else cell


def _padded(cell: Text, width: int, side: str) -> Text:
    padding = " " * (width - cell_len(cell.plain))
    if side == "<":
        return Text.assemble(cell, padding)
    return Text.assemble(padding, cell)


def bold_row(*cells: str) -> list[Cell]:
    """Return a row of a table in bold, as for its header."""
    return [literal(cell, "bold") for cell in cells]


def join_sections(sections: Iterable[list[Text]]) -> list[Text]:
    """Return the lines of all sections without trailing spaces, and a blank line between two sections that have any."""
    lines: list[Text] = []
    for section in sections:
        if lines and section:
            lines.append(Text())
        lines += section
    for line in lines:
        line.rstrip()
    return lines


def print_lines(lines: Iterable[Text]) -> None:
    """Print to the current stdout: in colour on a terminal, and as plain lines anywhere else."""
    stream = sys.stdout
    if stream is None:
        return
    # A stream that tees to a log often has only `write` and `flush`.
    encoding = getattr(stream, "encoding", None) or "utf-8"
    is_terminal = hasattr(stream, "isatty") and stream.isatty()

    text = _encodable_text(lines, encoding)
    console = Console(file=stream, force_terminal=is_terminal, force_jupyter=False)
    # If rich wrote to the stream itself, it would end the process on a broken pipe.
    with console.capture() as captured:
        console.print(text, soft_wrap=True, end="")

    try:
        stream.write(captured.get())
        stream.flush()
    except BrokenPipeError:
        # The text stays in the stream's buffer, where it would fail again at exit and change the exit status.
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())
        raise


def _encodable_text(lines: Iterable[Text], encoding: str) -> Text:
    """Join the lines. A line with characters that the encoding lacks has them escaped, and loses its style."""
    text = Text()
    for line in lines:
        encodable = line.plain.encode(encoding, "backslashreplace").decode(encoding)
        if encodable == line.plain:
            text.append(line)
        else:
            text.append(encodable)
        text.append("\n")
    return text
