# Any model's shapes, from its config.json: model=hf model.id=Qwen/Qwen3-4B, or a folder.
id: null
name: ${hub_name:${.id}}
hidden_size: ${hub_shape:${.id},hidden_size}
vocab_size: ${hub_shape:${.id},vocab_size}
model_type: ${hub_shape:${.id},model_type}
num_hidden_layers: ${hub_shape:${.id},num_hidden_layers}
num_attention_heads: ${hub_shape:${.id},num_attention_heads}
num_key_value_heads: ${hub_shape:${.id},num_key_value_heads}
head_dim: ${hub_shape:${.id},head_dim}
intermediate_size: ${hub_shape:${.id},intermediate_size}
max_position_embeddings: ${hub_shape:${.id},max_position_embeddings}
tie_word_embeddings: ${hub_shape:${.id},tie_word_embeddings}
layer_width: ${hub_shape:${.id},layer_width}
do_layer_norm_before: ${hub_shape:${.id},do_layer_norm_before}
num_experts: ${hub_shape:${.id},num_experts}
num_experts_per_tok: ${hub_shape:${.id},num_experts_per_tok}
moe_intermediate_size: ${hub_shape:${.id},moe_intermediate_size}
