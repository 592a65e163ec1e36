"""The ops, a folder each: how it may be cut, its NumPy reference, its kernels and its test cases."""
