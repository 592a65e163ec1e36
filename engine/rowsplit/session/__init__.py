"""Sessions: the worker process that runs them, and the front process that supervises it."""
