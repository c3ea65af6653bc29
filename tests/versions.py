"""Run the tests on each supported set of versions: python tests/versions.py [name ...] [-- pytest options]

Each set gets a virtual environment of its own, of up to 6 GB, which is kept for the next run.
"""

import argparse
import subprocess
import sys
import venv
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
MATRIX = {
    "newest": ["--upgrade", "torch", "lightning"],
    "2.14": ["torch==2.14.1", "lightning==2.6.6"],
    "cpu": ["torch==2.13.0", "lightning==2.6.6", "--extra-index-url", "https://download.pytorch.org/whl/cpu"],
    "2.11": ["torch==2.11.0", "lightning==2.6.6"],
    "oldest": ["torch==2.6.0", "lightning==2.4.0", "pytorch-lightning==2.4.0", "rich==13.0.0"],
}
TEST_PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["test"]
VERSIONS = "import lightning, torch; print('torch', torch.__version__, 'and Lightning', lightning.__version__)"


def run(name, folder, pytest_options):
    if not folder.exists():
        venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    # PyPI's torchvision does not load beside a CPU build, and the tests that need it skip without it.
    packages = [each for each in TEST_PACKAGES if name != "cpu" or each != "torchvision"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *MATRIX[name], *packages, "-e", ROOT], check=True)
    versions = subprocess.run([python, "-c", VERSIONS], check=True, capture_output=True, text=True).stdout.strip()
    print(f"== {name}: {versions}", flush=True)
    return versions, subprocess.run([python, "-m", "pytest", "-n", "2", *pytest_options], cwd=ROOT).returncode == 0


if __name__ == "__main__":
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(MATRIX))
    parser.add_argument("--environments", type=Path, default=ROOT / ".venv-matrix", help="where to keep them")
    options = parser.parse_args(sys.argv[1:split])
    if unknown := set(options.names) - set(MATRIX):
        parser.error(f"no such set: {', '.join(sorted(unknown))}. Choose from {', '.join(MATRIX)}.")
    results = {name: run(name, options.environments / name, sys.argv[split + 1 :]) for name in options.names or MATRIX}
    for name, (versions, passed) in results.items():
        print(f"{name}: {versions}: {'passed' if passed else 'FAILED'}")
    sys.exit(not all(passed for _, passed in results.values()))
