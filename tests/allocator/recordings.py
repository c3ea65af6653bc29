"""Other people's recordings of the real CUDA allocator. Most state no licence, so they are read in place."""

import gzip
import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "gpu-data" / "traces"


def names(**wanted):
    """Test parameters: the recordings whose index entry has these values."""
    if not FOLDER.is_dir():
        reason = f"{FOLDER} is absent; its allocator traces cannot be redistributed"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    index = json.loads((FOLDER / "index.json").read_text())
    return [entry["name"] for entry in index if wanted.items() <= entry.items()]


def load(name):
    return json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))
