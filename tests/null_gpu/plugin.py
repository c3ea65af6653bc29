"""Runs each test marked `cuda` on a real card if there is one, and otherwise on a new emulated one.

`@pytest.mark.cuda(card="L4", mib=4096)` gives `library.settings`, and always takes the emulator.
`@pytest.mark.cuda(real=True)` is for what the emulator cannot tell.
"""

import contextlib
import io
import os

import pytest
import torch

from tests.null_gpu import is_emulated, library
from tests.null_gpu.server import Emulator

NO_GPU = "needs a real GPU"
_EMULATOR = pytest.StashKey()
# Set in the process that runs one test, where the device is already what the marker asks for.
_inside = False


def _device_for(item):
    """The emulator's settings for this test, or None if it runs in this process."""
    marker = item.get_closest_marker("cuda")
    if marker is None or _inside or marker.kwargs.get("real"):
        return None
    return marker.kwargs if marker.kwargs or not torch.cuda.is_available() else None


def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("cuda")
        if marker and marker.kwargs.get("real") and (is_emulated() or not torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason=NO_GPU))
        elif _device_for(item) is not None and (reason := library.obstacle()):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    device, config = _device_for(item), item.config
    if device is None or library.obstacle() or item.get_closest_marker("skip"):
        return None
    if _EMULATOR not in config.stash:
        config.stash[_EMULATOR] = Emulator("pytest", "lightning_memsize.callback")
        config.add_cleanup(config.stash[_EMULATOR].close)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    arguments = [item.nodeid, *["--only-known-skips"] * config.getoption("--only-known-skips")]
    try:
        reports = config.stash[_EMULATOR].call(_run_one, config.rootpath, arguments, **device)
        reports = [config.hook.pytest_report_from_serializable(config=config, data=data) for data in reports]
    except RuntimeError as error:
        reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", str(error), "call")]
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    # The test before this one left the fixtures of their common module and class standing.
    item.session._setupstate.teardown_exact(nextitem)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _run_one(root, arguments):
    global _inside
    _inside, reports = True, []

    class Collector:
        def pytest_configure(self, config):
            self.config = config

        def pytest_runtest_logreport(self, report):
            reports.append(self.config.hook.pytest_report_to_serializable(config=self.config, report=report))

    os.chdir(root)
    for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
        del os.environ[name]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        pytest.main([*arguments, "-q", "-m", "", "-p", "no:cacheprovider"], plugins=[Collector()])
    assert reports, output.getvalue()
    return reports
