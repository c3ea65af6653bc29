import os

# Tests run side by side on few cores, and the truth about CPU scratch memory depends on the thread count.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a real GPU"))
        if item.get_closest_marker("zoo") and "zoo" not in config.getoption("markexpr"):
            item.add_marker(pytest.mark.skip(reason="third-party models run with -m zoo"))


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
