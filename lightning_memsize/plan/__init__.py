"""Estimates, the searches that take several of them, and the changes that they lead to in a live Trainer."""
