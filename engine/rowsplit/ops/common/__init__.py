"""What all ops share: the graph builder, the step tables, and a session as its kernels see it."""
