"""One module an operator family: its typed wrapper, public operator, gradient and fake kernels."""
