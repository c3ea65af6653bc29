"""This package reads a run's loaders, finds their worst batches, and builds those at other batch sizes.

- `loaders.py` finds the loaders of a loop, and `reloading.py` those that its hook builds for later epochs.
- `scan.py` reads one loader into a `LoaderProfile` (`loader_profile.py`). Its docstring names its parts.
- `building.py` builds a batch from a recipe that a profile gives.
- `resizing.py` copies a DataLoader with another batch size, for the real run.
- `reading.py` has the context in which the user's data code runs.
"""
