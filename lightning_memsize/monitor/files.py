"""Writing the package's own files beside a run's logs, which may be on any file system that Lightning knows."""

import posixpath
from collections.abc import Mapping

from lightning.fabric.utilities.cloud_io import get_filesystem

FOLDER = "memsize"
"""The name of the folder for them, within a logger's or the Trainer's own."""


def write_files(folder: str, contents_by_name: Mapping[str, bytes]) -> None:
    """Write files into a folder, and make that if need be."""
    filesystem = get_filesystem(folder)
    filesystem.makedirs(folder, exist_ok=True)
    for name, contents in contents_by_name.items():
        filesystem.pipe_file(posixpath.join(folder, name), contents)
