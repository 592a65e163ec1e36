"""Reads a `transformers` checkpoint (config.json, a tokenizer, safetensors) as the draft of a GGUF file."""
