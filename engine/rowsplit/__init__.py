"""rowsplit runs one GGUF language model across any devices."""
