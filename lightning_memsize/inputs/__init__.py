"""This package turns what users pass, and what the machine has, into records.

`arguments.py` checks options, `devices.py` and `host_memory.py` describe the device, `strategies.py` and
`deepspeed_config.py` the strategy, and `trainer_settings.py` the rest of a Trainer. `batches.py` looks inside a batch,
`cutting/` cuts one into micro-batches, and `data/` reads loaders.
"""
