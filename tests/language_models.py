"""Small transformers models of each architecture, and what transformers makes of them."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from bench.workloads.decoding.model import randomise

WORDS = [f"w{number}" for number in range(200)]
COMMON = {
    "vocab_size": 200,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
GATED = {"num_key_value_heads": 2, "intermediate_size": 72}
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 16,
}  # fmt: skip
YARN_ROPE = {
    "rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64,
}  # fmt: skip
ARCHITECTURES = {
    "qwen2": ("qwen2", GATED | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", GATED | {"head_dim": 20, "rope_parameters": YARN_ROPE}),
    "llama": ("llama", GATED | {"num_key_value_heads": 1, "rope_parameters": LLAMA3_ROPE}),
    "llama_biased": ("llama", GATED | {"attention_bias": True, "mlp_bias": True}),
    "opt": ("opt", {"ffn_dim": 72}),
    "opt_post_norm": (
        "opt", {"ffn_dim": 72, "do_layer_norm_before": False, "word_embed_proj_dim": 32},
    ),
    "opt_bare": (
        "opt",
        {"ffn_dim": 72, "enable_bias": False, "layer_norm_elementwise_affine": False,
         "_remove_final_layer_norm": True},
    ),
}  # fmt: skip
WINDOWED = {
    "mistral": ("mistral", GATED | {"sliding_window": 5}),
    "qwen2_sliding": (
        "qwen2", GATED | {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 2},
    ),
    "gemma3": (
        "gemma3_text",
        GATED | {"head_dim": 16, "query_pre_attn_scalar": 90, "final_logit_softcapping": 9.0,
                 "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"],
                 "tie_word_embeddings": False},
    ),
}  # fmt: skip


def make_model(name="qwen2", device="cpu", dtype=torch.float32, **fields):
    family, own = (ARCHITECTURES | WINDOWED).get(name, (name, GATED))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | own | fields))
    randomise(model, seed=0)
    return model.to(device, dtype).eval()


def save_checkpoint(folder):
    make_model("llama").save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w9 {{ messages[0].content }} w8"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)


def left_padded(lengths, device="cpu", seed=0):
    width = max(lengths)
    mask = torch.arange(width, 0, -1) <= torch.tensor(lengths)[:, None]
    source = torch.Generator().manual_seed(seed)
    prompts = torch.randint(COMMON["vocab_size"], mask.shape, generator=source)
    return prompts.to(device), mask.long().to(device)


@torch.no_grad()
def logits_alone(model, prompts, mask, tokens):
    """Each row by itself, with no padding and no cache."""
    rows = (
        model(torch.cat([prompt[real.bool()], new[:-1]])[None], use_cache=False).logits[0]
        for prompt, real, new in zip(prompts, mask, tokens, strict=True)
    )
    return torch.stack([row[-tokens.shape[1] :] for row in rows]).cpu()


def assert_greedy(decoder, model, prompts, mask, steps=3):
    out = decoder.generate(prompts, mask, max_new_tokens=steps, return_logits=True)
    expected = logits_alone(model, prompts, mask, out.tokens)
    real, likeliest = out.mask.cpu(), expected.log_softmax(2).max(2)
    assert_close(out.logits, expected * real[..., None], atol=2e-4, rtol=0)
    assert torch.equal(out.tokens.cpu()[real], likeliest.indices[real])
    assert_close(out.logprobs.cpu(), likeliest.values * real, atol=2e-4, rtol=0)
    return out
