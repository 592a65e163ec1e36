"""Fences and collectives over rows of bytes, and their transports. Knows no graph and no model."""
