"""Noticing that an option of the command was typed after the script's name, and so went to the script."""

import argparse
from collections.abc import Callable
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, patch
from lightning_memsize.cli.options import Options, parser
from lightning_memsize.cli.terminal import complain


class ArgumentWatch:
    """Finds the script's arguments that are named like options of the command, and that the script does not declare.

    It sees the options that are declared to argparse, or to a library on top of it such as LightningCLI's. A script
    that reads its arguments in another way gets the hint even for an option of its own.
    """

    def __init__(self, options: Options) -> None:
        our_options: set[str] = set()
        with _collecting_options(our_options):
            parser()
        our_options -= {"-h", "--help", "-m"}
        typed_names = dict.fromkeys(argument.partition("=")[0] for argument in options.arguments)
        self._named_like_ours = [name for name in typed_names if name in our_options]
        self._scripts_options: set[str] = set()

    def installed(self) -> Patch:
        """Return a context in which the options that the script declares are collected."""
        return _collecting_options(self._scripts_options)

    def hint_at_misplaced(self) -> None:
        """Tell the user of the arguments that were probably meant for the command. A second call does nothing."""
        misplaced = [name for name in self._named_like_ours if not self._is_declared(name)]
        self._named_like_ours = []
        if misplaced:
            complain(f"passing {', '.join(misplaced)} to the script. Options of lightning-memsize go before its name.")

    def _is_declared(self, name: str) -> bool:
        # argparse also accepts the start of an option's name.
        return any(option.startswith(name) for option in self._scripts_options)


def _collecting_options(names: set[str]) -> Patch:
    """Return a context in which each option that is declared to any argparse parser is added to `names`."""

    def init_action(original: Callable[..., None], action: argparse.Action, /, *args: Any, **kwargs: Any) -> None:
        original(action, *args, **kwargs)
        names.update(action.option_strings or ())

    return patch(Effect.SCRIPT_OPTIONS, argparse.Action, "__init__", init_action)
