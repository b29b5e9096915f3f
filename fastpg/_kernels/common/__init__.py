"""What the kernels share: SIMD, double-double, rows, the softmax, memory and threads."""
