"""The training loops that a rehearsal runs."""
