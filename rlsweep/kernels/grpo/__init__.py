"""The fused LM head: its log-probs, and the GRPO loss."""
