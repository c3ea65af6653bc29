"""The Windows builds of Python and torch, run under Wine. `python -m tests.versions wine` uses this.

It needs `wine` (Debian 12's 8.0 will do) and `micromamba` on the PATH. Wine is not Windows: it has no CUDA here, and
no integrity levels, for which the tests get the stand-in of `wine_integrity.py`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROGRAMS = ["wine", "micromamba"]
PYTHON_VERSION = "3.11"
PYTHON = r"C:\python\python.exe"
# pip reads a package's conditions for the system that it runs on, so it would give torch the dependencies of Linux.
WITHOUT_DEPENDENCIES = [
    "torch==2.14.1",
    "lightning==2.6.6",
    "pytorch-lightning==2.6.6",
    "torchmetrics",
]
THEIR_DEPENDENCIES = [
    "filelock",
    "typing-extensions",
    "sympy",
    "networkx",
    "jinja2",
    "fsspec[http]",
    "setuptools",
    "pillow",
    "pyyaml",
    "tqdm",
    "colorama",
    "packaging",
]
OUR_DEPENDENCIES = ["lightning-utilities", "numpy", "rich", "psutil", "cloudpickle", "threadpoolctl"]
# Tests that need these are skipped. Most rest on a library written in Rust, which needs a DLL that Wine 8 lacks.
# torchmetrics would import the first in each sealed process, of which the tests start hundreds.
LEFT_OUT = [
    "torchvision",
    "transformers",
    "peft",
    "diffusers",
    "datasets",
    "wandb",
    "nbclient",
    "torchao",
    "bitsandbytes",
]
FOR_THE_TESTS = [
    "pytest",
    "pytest-xdist",
    "hypothesis",
    "tensorboard",
    "matplotlib",
    "h5py",
    "jsonargparse[signatures]<5",
]


class Wine:
    """A Wine prefix in `folder`, with Python, the dependencies, and a copy of the checkout."""

    def __init__(self, folder):
        self.folder = folder.resolve()
        self.drive = self.folder / "drive_c"
        self.site_packages = self.drive / "python" / "Lib" / "site-packages"
        self.checkout = self.drive / "memsize"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self.environment = inherited | {
            "WINEPREFIX": str(self.folder),
            "WINEDEBUG": "-all",
            "WINEPATH": r"C:\python;C:\python\Library\bin",
            # Wine offers to install the first two, and its own C runtime lacks functions that torch calls.
            "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase,vcruntime140,vcruntime140_1,msvcp140,vcomp140=n,b",
            # Intel's OpenMP would ask for NUMA nodes, which Wine does not implement.
            "KMP_AFFINITY": "disabled",
        }

    def install(self):
        """Make the prefix, unless an earlier run did."""
        link = self.site_packages / "memsize.pth"
        if link.exists():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        for command in (["wineboot", "--init"], ["winecfg", "-v", "win10"]):
            subprocess.run(["wine", *command], env=self.environment, check=True)
        conda = ["micromamba", "create", "--yes", "--quiet", "--platform", "win-64", "--channel", "conda-forge"]
        packages = [f"python={PYTHON_VERSION}", "ucrt", "vc14_runtime"]
        subprocess.run([*conda, "--prefix", self.drive / "python", *packages], check=True)
        # micromamba puts pip in `lib`, which to Wine is the same folder as `Lib`.
        shutil.rmtree(self.drive / "python" / "lib", ignore_errors=True)
        self._pip("--no-deps", *WITHOUT_DEPENDENCIES)
        self._pip(*THEIR_DEPENDENCIES, *OUR_DEPENDENCIES, *FOR_THE_TESTS)
        # Through this drive, the package would find Linux's /proc.
        (self.folder / "dosdevices" / "z:").unlink()
        link.write_text("C:\\memsize\nimport tests.wine_integrity\n")

    def _pip(self, *arguments):
        for_windows = ["--platform", "win_amd64", "--python-version", PYTHON_VERSION, "--only-binary", ":all:"]
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", self.site_packages]
        subprocess.run([*install, *for_windows, *arguments], check=True)

    def copy_checkout(self, root):
        """Replace the prefix's copy of the checkout with the files that git does not ignore."""
        shutil.rmtree(self.checkout, ignore_errors=True)
        listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=root, text=True).splitlines():
            if Path(root, name).is_file():
                (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(root / name, self.checkout / name)

    def python(self, *arguments, **variables):
        """Run Python in the copy of the checkout, and return whether it succeeded."""
        # Python under Wine cannot write to a file that it inherits, so its output goes through a pipe.
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = ["wine", PYTHON, *arguments]
        with subprocess.Popen(command, cwd=self.checkout, env=self.environment | variables, **streams) as process:
            for line in process.stdout:
                print(line.decode(errors="replace").rstrip(), flush=True)
        return process.returncode == 0


def run(root, folder, pytest_options):
    """Run the quick start, the command and the quick tests, and return whether all passed."""
    wine = Wine(folder)
    wine.install()
    wine.copy_checkout(root)
    # With the quick start's own budget the run does not fit, and the command would exit with 1, as after a crash.
    options = ["--gpu", "RTX 4060,L4", "--budget", "4GiB"]
    results = [
        wine.python("examples/quickstart.py"),
        wine.python("-m", "lightning_memsize", *options, "examples/quickstart.py"),
        wine.python("-m", "pytest", "-n", "2", *pytest_options, WINE_INTEGRITY="1"),
    ]
    return all(results)
