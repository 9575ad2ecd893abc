# Qwen/Qwen2.5-3B
name: qwen2_5_3b
hidden_size: 2048
vocab_size: 151936
