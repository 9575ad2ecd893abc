"""GRPO without a trainer: samples a group with GraphDecoder, and trains on it with fused_grpo_loss.

python examples/own_loop.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlsweep import GraphDecoder, fused_grpo_loss, read_head

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
tokenizer = AutoTokenizer.from_pretrained(name)
decoder, head = GraphDecoder(model), read_head(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

# The decoder sees that a group's rows are equal, and computes their prompt once.
prompts = tokenizer(["The sky is"] * 8, return_tensors="pt").input_ids.to(device)
for step in range(3):
    drawn = decoder.generate(prompts, max_new_tokens=16, temperature=1.0)
    decoder.release()  # so that training can use the cache's memory
    texts = tokenizer.batch_decode(drawn.tokens, skip_special_tokens=True)
    rewards = -torch.tensor([float(len(text)) for text in texts], device=device)

    hidden = model.get_decoder()(torch.cat([prompts, drawn.tokens], 1)).last_hidden_state
    hidden = hidden[:, prompts.shape[1] - 1 : -1]  # each position predicts the next token
    advantages = rewards - rewards.mean()
    out = fused_grpo_loss(
        hidden, head.weight, drawn.tokens, drawn.mask, advantages, **head.keywords()
    )
    out.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: mean reward {rewards.mean():.1f}")
