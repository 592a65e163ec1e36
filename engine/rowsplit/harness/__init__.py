"""The op-level harness: the usual pipeline on a graph of one op, held against the NumPy references."""
