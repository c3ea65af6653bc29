"""Changes that reach beyond the package's own objects: the list of them, and the one way to patch."""
