"""Cuts a graph across groups of sessions. Pure: it opens no device, reads no weight and knows no op."""
