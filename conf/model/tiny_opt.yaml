# Runs on a CPU in seconds, and shrinks the workload's default sizes too.
name: tiny_opt
model_type: opt
hidden_size: 64
vocab_size: 2000
num_hidden_layers: 2
num_attention_heads: 4
intermediate_size: 256
max_position_embeddings: 2048
tie_word_embeddings: true
do_layer_norm_before: true
tiny: true
