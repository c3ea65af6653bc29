"""Each test fails when NumPy changes a private name in _compat/numpy_files.py."""

import numpy as np

from lightning_memsize._compat.numpy_files import numpy_openers


def test_savetxt_opens_its_file_through_a_table_of_its_own(monkeypatch):
    opened = []

    def recording(path, *args, **kwargs):
        opened.append(path)
        return open(path, *args, **kwargs)

    [(owner, name, openers)] = numpy_openers(lambda opener: recording)
    monkeypatch.setattr(owner, name, openers)
    np.savetxt("values.txt", [1.0])
    assert opened == ["values.txt"]
