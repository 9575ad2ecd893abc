# Qwen/Qwen2.5-7B
name: qwen2_5_7b
hidden_size: 3584
vocab_size: 152064
