"""From a plan to one Program per session: fusion, memory layout, exchanges and kernel choice. Pure."""
