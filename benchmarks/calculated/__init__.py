"""What a step would cost an H100, calculated on the null GPU from the kernels that it launches."""
