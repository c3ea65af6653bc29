"""Rehearsing a training loop that a script has written itself, with no Lightning Trainer."""
