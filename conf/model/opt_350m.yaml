# Post-norm, with embeddings that are projected to and from wider layers.
name: opt_350m
repo: facebook/opt-350m
model_type: opt
hidden_size: 512
vocab_size: 50272
num_hidden_layers: 24
num_attention_heads: 16
intermediate_size: 4096
max_position_embeddings: 2048
tie_word_embeddings: true
layer_width: 1024
do_layer_norm_before: false
