"""Each test fails when the system no longer gives _compat/zeros.py a mapping that takes no memory."""

import psutil
import pytest

from lightning_memsize._compat.zeros import map_zeros


def test_a_mapping_may_be_larger_than_the_machines_memory():
    size_bytes = 8 * psutil.virtual_memory().total  # That is more than any usual swap space too.
    with map_zeros(size_bytes) as zeros:
        assert len(zeros) == size_bytes
        assert (zeros[0], zeros[-1]) == (0, 0)
        with pytest.raises(TypeError, match="readonly"):
            zeros[0] = 1


def test_a_writable_mapping_keeps_what_is_written():
    with map_zeros(1 << 20, writable=True) as zeros:
        zeros[5] = 1
        assert zeros[4:7] == b"\0\1\0"
