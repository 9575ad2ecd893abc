# Runs on a CPU in seconds, and shrinks the workload's default sizes too.
name: tiny
model_type: qwen2
hidden_size: 64
vocab_size: 2000
num_hidden_layers: 2
num_attention_heads: 4
num_key_value_heads: 2
intermediate_size: 160
max_position_embeddings: 8192
tie_word_embeddings: true
tiny: true
