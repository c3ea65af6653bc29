"""The figures of an estimate, worked out from a trace: the device's memory, the host's, and the tables beside them."""
