"""Everything that users read and see: the report, warnings, errors and the picture.

`printing` assembles the report from the sections of `summary` and `details`. `gpu_table`, `measured` and `picture` show
an estimate in other ways. `sentences`, `messages` and `micro_batches` turn records into sentences, and `wording` has
the phrases that several modules share. `lines` lays text out and prints it.
"""
