import gc
import os
import sys

# Tests run side by side on few cores, and the truth about CPU scratch memory depends on the thread count.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# AMX's buffers are not modelled to the byte. tests/rehearsal/kernels/test_cpu_accuracy.py bounds the error with them.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_FP16")

import hypothesis
import pytest

from lightning_memsize.isolation import forking
from tests import versions
from tests.null_gpu import library, plugin
from tests.null_gpu.server import Emulator

hypothesis.settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=hypothesis.HealthCheck,
)
hypothesis.settings.load_profile("quick")

NOT_ZOO = "third-party models run with -m zoo"
# With --only-known-skips, a skip for any other reason fails.
KNOWN_SKIPS = (
    plugin.NO_GPU,
    NOT_ZOO,
    "the docs' figures are from",
    "no recording from a real GPU",
)


# These are about Linux's seals, and import what only POSIX has.
collect_ignore = [] if sys.platform == "linux" else ["isolation/test_seal.py", "isolation/test_side_effects.py"]


def pytest_configure(config):
    config.pluginmanager.register(plugin)


def pytest_addoption(parser):
    parser.addoption("--only-known-skips", action="store_true", help="fail a test that skips for an unlisted reason")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the markers.
def pytest_collection_modifyitems(config, items):
    seen_tests = set()
    for item in items:
        # The quick set has one case of each test.
        test = item.nodeid.partition("[")[0]
        if test in seen_tests:
            item.add_marker(pytest.mark.slow)
        seen_tests.add(test)
        if item.get_closest_marker("forks") and not forking.IS_SUPPORTED:
            item.add_marker(pytest.mark.skip(reason="needs a system on which the package forks"))
        if item.get_closest_marker("zoo") and "zoo" not in config.getoption("markexpr"):
            item.add_marker(pytest.mark.skip(reason=NOT_ZOO))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        skip_if_unusable(error)
        raise


def skip_if_unusable(error):
    if any(error.name in names for names in versions.UNUSABLE.values()):
        pytest.skip(f"needs {error.name}", allow_module_level=True)


class ModuleThatMaySkip(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                skip_if_unusable(error.__cause__)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return ModuleThatMaySkip.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_skip = report.skipped and isinstance(report.longrepr, tuple)
    if is_skip and item.config.getoption("--only-known-skips"):
        reason = report.longrepr[2]
        if not any(known in reason for known in KNOWN_SKIPS):
            report.outcome, report.longrepr = "failed", f"This skip is not in KNOWN_SKIPS. {reason}"
    return report


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Spares each collection of garbage the millions of objects that were imported, which took a third of the time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lasting_workspaces(monkeypatch):
    """For figures that are small beside cuBLAS's workspace: it then adds the same to each peak, in every torch."""
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")
    monkeypatch.setenv("CUBLASLT_WORKSPACE_SIZE", "0")


@pytest.fixture(scope="session")
def emulator():
    if reason := library.obstacle():
        pytest.skip(reason)
    with Emulator() as emulator:
        yield emulator
