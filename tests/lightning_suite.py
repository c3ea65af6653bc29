"""Lightning's own tests, with and without the callback in every Trainer: python -m tests.lightning_suite CHECKOUT

CHECKOUT is a clone of Lightning at the installed release, whose test requirements must be installed. Further
arguments go to pytest, in place of the default folders. It lists each test that passes only without the callback.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDERS = ("callbacks", "checkpointing", "core", "loggers", "loops", "models", "trainer", "tuner")
_RESULTS, _WITH_CALLBACK, _ONLY = "LIGHTNING_SUITE_RESULTS", "LIGHTNING_SUITE_CALLBACK", "LIGHTNING_SUITE_ONLY"


def pytest_configure(config):
    """This file is also a plugin of the pytest that it starts."""
    if not os.environ.get(_WITH_CALLBACK):
        return
    from lightning.pytorch import Trainer

    from lightning_memsize import MemSizeCallback, is_rehearsing

    construct = Trainer.__init__

    @functools.wraps(construct)
    def with_callback(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        if not is_rehearsing():
            self.callbacks.insert(0, MemSizeCallback(verbose=False))

    Trainer.__init__ = with_callback


def pytest_collection_modifyitems(items):
    if only := json.loads(os.environ.get(_ONLY, "null")):
        items[:] = [item for item in items if item.nodeid in only]


def pytest_runtest_logreport(report):
    if _RESULTS in os.environ and (report.failed or report.when == "call"):
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message.splitlines()[0] if crash else ""
        with open(os.environ[_RESULTS], "a") as results:
            print(json.dumps([report.nodeid, report.outcome, reason]), file=results)


def outcomes(checkout, arguments, *, with_callback, only=None):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results")
        # Under a name of its own, since Lightning's checkout has a `tests` too.
        Path(folder, "lightning_suite.py").write_text(Path(__file__).read_text())
        paths = os.pathsep.join([folder, str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", folder)])
        environment = {"PYTHONPATH": paths, _RESULTS: str(results), _WITH_CALLBACK: "1" * with_callback}
        environment[_ONLY] = json.dumps(only)
        command = [sys.executable, "-m", "pytest", "-p", "lightning_suite", "-q", "--tb=line", *arguments]
        subprocess.run(
            [*command, "--continue-on-collection-errors"], cwd=checkout / "tests", env=os.environ | environment
        )
        return {name: rest for name, *rest in map(json.loads, results.read_text().splitlines())}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    arguments = options.arguments or [f"tests_pytorch/{name}" for name in FOLDERS]
    ours = outcomes(options.checkout, arguments, with_callback=True)
    failed = {name: reason for name, (outcome, reason) in ours.items() if outcome == "failed"}
    plain = outcomes(options.checkout, arguments, with_callback=False, only=list(failed)) if failed else {}
    differing = {name: reason for name, reason in failed.items() if plain.get(name, [""])[0] == "passed"}
    for name, reason in differing.items():
        print(f"{name}: {reason[:200]}")
    passed = sum(outcome == "passed" for outcome, _ in ours.values())
    print(f"{passed} tests pass with the callback, and {len(differing)} more only without it.")


if __name__ == "__main__":
    main()
