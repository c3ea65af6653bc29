"""Rules for torch's CUDA kernels, cuBLAS and cuDNN."""
