"""Runs ops on hollow tensors and records what they would allocate. Nothing here knows Lightning."""
