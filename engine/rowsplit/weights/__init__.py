"""Model files: GGUF headers and shards, block formats, the hub and safetensors import."""
