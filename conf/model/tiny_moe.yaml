# Runs on a CPU in seconds, and shrinks the workload's default sizes too.
name: tiny_moe
model_type: qwen3_moe
hidden_size: 64
vocab_size: 2000
num_hidden_layers: 2
num_attention_heads: 4
num_key_value_heads: 2
num_experts: 4
num_experts_per_tok: 2
moe_intermediate_size: 32
max_position_embeddings: 8192
tie_word_embeddings: false
tiny: true
