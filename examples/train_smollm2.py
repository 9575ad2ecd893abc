"""Teaches SmolLM2-135M-Instruct to answer a sum with the number alone.

    pip install '.[trl]'
    python examples/train_smollm2.py [--lora] [--steps 60]

With `from trl import ...` in place of `from rlsweep.trl import ...`, it is a script for TRL.
"""

import argparse
import re
from itertools import product

import torch
from datasets import Dataset
from peft import LoraConfig

from rlsweep.trl import GRPOConfig, GRPOTrainer


def correct(completions, total, **unused):
    """Whether the last number in the answer is the sum."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(n)]) for found, n in zip(numbers, total, strict=True)]


def brief(completion_ids, **unused):
    return [-len(ids) / 32 for ids in completion_ids]


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--lora", action="store_true", help="train adapters of rank 16")
parser.add_argument("--output", default="outputs/smollm2", help="where the model is saved")
options = parser.parse_args()

sums = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b}
    for a, b in product(range(20), repeat=2)
]
has_gpu = torch.cuda.is_available()
trainer = GRPOTrainer(
    options.model,
    reward_funcs=[correct, brief],
    train_dataset=Dataset.from_list(sums),
    peft_config=LoraConfig(r=16, target_modules="all-linear") if options.lora else None,
    args=GRPOConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=3e-4 if options.lora else 1e-5,
        num_generations=8,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        max_completion_length=32,
        logging_steps=5,
        save_strategy="no",
        bf16=has_gpu,
        use_cpu=not has_gpu,
    ),
)
trainer.train()
trainer.save_model()
