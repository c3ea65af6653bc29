"""Running each batch of a live Trainer in the micro-batches that it needs, and again after it runs out of memory."""
