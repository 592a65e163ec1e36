"""What all ops share: the graph builder, the step tables, and the view of a session that kernels are chosen in."""
