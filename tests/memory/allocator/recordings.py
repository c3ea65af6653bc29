"""Recordings of torch's CUDA allocator: ours from the emulated GPU, and any others that ALLOCATOR_TRACES names.

Other people's recordings from real cards mostly state no licence, so they are not in this repository.
"""

import gzip
import json
import os
from pathlib import Path

OURS = Path(__file__).with_name("traces")
FOLDERS = [OURS, *map(Path, filter(None, [os.environ.get("ALLOCATOR_TRACES")]))]


def names(**wanted):
    """Test parameters: the recordings whose index entry has these values."""
    entries = (entry for folder in FOLDERS for entry in json.loads((folder / "index.json").read_text()))
    return [entry["name"] for entry in entries if wanted.items() <= entry.items()]


def load(name):
    path = next(path for folder in FOLDERS if (path := folder / f"{name}.json.gz").exists())
    return json.loads(gzip.decompress(path.read_bytes()))
