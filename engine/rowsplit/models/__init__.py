"""Architectures: each is a function from a header to a graph, over shared blocks."""
