"""Explaining leaks, leftovers, wrong predictions and out-of-memory errors."""
