import warnings

import pytest

from lightning_memsize.errors import MemSizeWarning


@pytest.fixture(autouse=True)
def unexpected_warnings_fail():
    """The monitor reports its own failures as warnings, so a test would otherwise pass over them."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", MemSizeWarning)
        yield
