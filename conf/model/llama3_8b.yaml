# meta-llama/Meta-Llama-3-8B
name: llama3_8b
hidden_size: 4096
vocab_size: 128256
