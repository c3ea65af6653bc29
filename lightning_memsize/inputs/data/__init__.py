"""Reading a run's batches, and building them at other sizes."""
