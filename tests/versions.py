"""Run the tests on each supported set of versions: python -m tests.versions [name ...] [-- pytest options]

Each set needs its Python on the PATH. It gets a virtual environment of its own, of up to 6 GB, which is kept for the
next run. The set "wine" is the Windows builds under Wine (tests/wine.py), and runs only the quick tests.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from tests import wine

ROOT = Path(__file__).resolve().parent.parent
CPU_INDEX = ["--extra-index-url", "https://download.pytorch.org/whl/cpu"]
MATRIX = {
    "newest": ("python3.15", ["--upgrade", "torch", "lightning"]),
    "2.14": ("python3.11", ["torch==2.14.1", "lightning==2.6.6"]),
    "cpu": ("python3.11", ["torch==2.13.0", "lightning==2.6.6", *CPU_INDEX]),
    "2.11": ("python3.12", ["torch==2.11.0", "lightning==2.6.6"]),
    "oldest": ("python3.10", ["torch==2.6.0", "lightning==2.4.0", "pytorch-lightning==2.4.0", "rich==13.0.0"]),
}
NAMES = [*MATRIX, "wine"]
# These cannot be imported beside that torch, and the tests that need them skip without them.
UNUSABLE = {"cpu": ["torchvision"], "oldest": ["torchao", "liger_kernel"], "wine": wine.LEFT_OUT}
VERSIONS = "import lightning, torch; print('torch', torch.__version__, 'and Lightning', lightning.__version__)"


def programs_for(name):
    return wine.PROGRAMS if name == "wine" else [MATRIX[name][0]]


def run(name, folder, pytest_options):
    if name == "wine":
        return " ".join(wine.WITHOUT_DEPENDENCIES), wine.run(ROOT, folder, pytest_options)
    interpreter, packages = MATRIX[name]
    if not folder.exists():
        subprocess.run([interpreter, "-m", "venv", folder], check=True)
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages, "-e", f"{ROOT}[test]"], check=True)
    if name in UNUSABLE:
        subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", *UNUSABLE[name]], check=True)
    versions = subprocess.run([python, "-c", VERSIONS], check=True, capture_output=True, text=True).stdout.strip()
    print(f"== {name}: {interpreter}, {versions}", flush=True)
    return versions, subprocess.run(
        [python, "-m", "pytest", "-n", "2", "-m", "", *pytest_options], cwd=ROOT
    ).returncode == 0


if __name__ == "__main__":
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(NAMES))
    parser.add_argument("--environments", type=Path, default=ROOT / ".venv-matrix", help="where to keep them")
    options = parser.parse_args(sys.argv[1:split])
    names = options.names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no such set: {', '.join(sorted(unknown))}. Choose from {', '.join(NAMES)}.")
    if absent := {program for name in names for program in programs_for(name) if not shutil.which(program)}:
        parser.error(f"not on the PATH: {', '.join(sorted(absent))}")
    results = {name: run(name, options.environments / name, sys.argv[split + 1 :]) for name in names}
    for name, (versions, passed) in results.items():
        print(f"{name}: {versions}: {'passed' if passed else 'FAILED'}")
    sys.exit(not all(passed for _, passed in results.values()))
