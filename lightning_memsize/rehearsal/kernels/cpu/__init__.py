"""Rules for torch's CPU kernels and oneDNN."""
