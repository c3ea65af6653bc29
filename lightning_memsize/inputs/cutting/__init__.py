"""Cutting a batch into micro-batches and joining their results. The rehearsal and the live run share this."""
