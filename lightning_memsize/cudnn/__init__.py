"""Asking the installed cuDNN which workspaces a convolution takes on a GPU that need not be there.

`client.py` is the way in. It starts `server.py` as a process of its own, because cuDNN looks for the GPU's driver,
which a sealed fork must leave alone. There `convolution.py` goes through the plans as torch would, by the calls in
`backend.py`, for the GPU that `device.py` describes. The server imports nothing but these modules and Python's own.
"""
