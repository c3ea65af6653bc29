"""Runs ops on hollow tensors and records what they would allocate. Nothing here knows Lightning.

The folder reads best in this order:

1. `hollow` makes tensors that have a size but no memory, and writes down when each one is allocated and freed.
2. `context` holds the state of one trace, which all the other modules share.
3. `recorder` takes the place of every kernel. It asks `op_plans` what an op allocates, and hands unusual ops to
   `dynamic`, `sparse` and `foreign`.
4. `device_mode` makes hollow tensors look, from Python, as if they were on the target device.
5. `deferred`, `remembering` and `values` compute a tensor's contents if the step asks for them.
6. `labels` marks phases and modules in the trace, and tells weights, gradients and optimizer state from the rest.

The other modules add to that core. `fake_streams` stands in for CUDA's streams, `compiled` follows
`torch.compile`, `libraries` adapts other packages, and `dependence` follows the samples of a batch through a step.
"""
