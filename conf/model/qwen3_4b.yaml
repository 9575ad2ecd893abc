# Qwen/Qwen3-4B
name: qwen3_4b
hidden_size: 2560
vocab_size: 151936
