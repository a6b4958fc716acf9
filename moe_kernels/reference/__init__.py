"""Each public operator in plain PyTorch, with the same arguments, written to be read.

These are the tests' oracle, and what runs on devices that have no kernels (MPS, XPU).
"""
