"""The fused LM head and GRPO loss."""
