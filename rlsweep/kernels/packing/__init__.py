"""A GRPO training step on packed sequences, in JAX, for Tunix's Qwen models."""
