"""Noticing that an option of the command was typed after the script's name, and so went to the script."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, patch
from lightning_memsize.cli.options import Options, parser
from lightning_memsize.cli.terminal import complain


class ArgumentWatch:
    """Holds the script's arguments that are named like our options, until a parser of the script takes them."""

    def __init__(self, options: Options) -> None:
        listed = parser().format_help().partition("examples:")[0]
        ours = set(re.findall(r"--[\w-]+", listed)) - {"--help"}
        self._untaken = [name for name in _option_names(options.arguments) if name in ours]

    def installed(self) -> Patch:
        return patch(Effect.SCRIPT_TRAINER, argparse.ArgumentParser, "parse_known_args", self._parse)

    def hint_at_misplaced(self) -> None:
        """Tell the user of those that no parser has taken, once."""
        if self._untaken:
            names = ", ".join(self._untaken)
            complain(f"passing {names} to the script. Options of lightning-memsize go before its name.")
        self._untaken = []

    def _parse(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        namespace, unknown = original(*args, **kwargs)
        unknown_names = _option_names(unknown)
        self._untaken = [name for name in self._untaken if name in unknown_names]
        return namespace, unknown


def _option_names(arguments: Any) -> list[str]:
    return list(dict.fromkeys(argument.partition("=")[0] for argument in arguments))
