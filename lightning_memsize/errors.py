"""This module has the warning that users filter and the error that they catch."""


class MemSizeWarning(UserWarning):
    """The run will not fit, leaks memory, or could not be estimated in full."""


class MemoryBudgetError(RuntimeError):
    """The run needs more memory than its budget, and was stopped before it started."""
