"""Planning inside a live Trainer, and changing its batch size."""
