"""The layers are listed in pyproject.toml."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not importlib.util.find_spec("importlinter"), reason="needs import-linter")
def test_each_part_imports_only_from_those_below_it_and_nothing_forms_a_cycle():
    lint = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    result = subprocess.run([sys.executable, "-c", lint], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "2 kept, 0 broken" in result.stdout, result.stdout + result.stderr


def test_what_follows_a_trace_needs_no_torch():
    parts = "memory.parallel memory.analysis.footprint memory.analysis.formulas memory.analysis.layers"
    parts += " report.gpu_table result"
    imports = "; ".join(f"import lightning_memsize.{part}" for part in parts.split())
    subprocess.run([sys.executable, "-c", f"import sys; {imports}; assert 'torch' not in sys.modules"], check=True)
