"""The checks that explain leaks, leftover memory, a used-up budget, wrong predictions and out-of-memory errors.

Each check returns its message, or None if it has nothing to say. The `Monitor` decides when to run it, and warns.
"""
