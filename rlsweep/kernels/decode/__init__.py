"""Generation from a transformers model's own weights, one CUDA graph a token."""
