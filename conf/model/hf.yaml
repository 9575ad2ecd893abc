# Any model's shapes, from its config.json: model=hf model.id=Qwen/Qwen3-4B, or a folder.
id: null
name: ${hub_name:${.id}}
hidden_size: ${hub_shape:${.id},hidden_size}
vocab_size: ${hub_shape:${.id},vocab_size}
