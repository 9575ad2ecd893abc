"""One of two gloo ranks. It saves the runs of TRL's trainer and of ours under DDP and FSDP2."""

import gc
import os
import sys
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import trl
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from peft import LoraConfig

import rlsweep.trl
from tests.trl.flash_on_cpu import flash_on_cpu
from tests.trl.training import EOS, make_trainer, saved, scripted, train

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}
CASES = {
    "ddp": {"beta": 0.3, "gradient_checkpointing": True, "num_iterations": 2},
    "ddp_lora": {"loss_type": "bnpo"},
    "fsdp2": FSDP2 | {"loss_type": "grpo", "mask_truncated_completions": True},
    "fsdp2_lora_compiled": FSDP2 | {"beta": 1.0},
    "fsdp2_untied": {
        "fsdp": True, "fsdp_config": {"version": 2, "activation_checkpointing": True}, "beta": 0.3,
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
    },
}  # fmt: skip


def allow_fsdp_on_cpus():
    """Accelerate takes up an FSDP plugin only on accelerators, though PyTorch needs none."""
    usual = AcceleratorState.__init__

    def start(state, *arguments, fsdp_plugin=None, **options):
        usual(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = start


def uneven(prompts, step):
    """The second rank needs fewer packs than the first, and at first all its rows are truncated."""
    rows = scripted(prompts, step)
    if dist.get_rank():
        return [[2 + n, EOS if step else 2] for n in range(len(rows))]
    return rows


@mock.patch.dict(os.environ)  # where Accelerate notes that FSDP is in use
def run(kind, case, folder, model):
    AcceleratorState._reset_state(reset_partial_state=True)
    given = {"peft_config": LoraConfig(r=4, target_modules="all-linear")} if "lora" in case else {}
    trainer = make_trainer(kind, folder, model, script=uneven, given=given, **deepcopy(CASES[case]))
    with flash_on_cpu() if "compiled" in case else nullcontext():
        return train(trainer)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    # Once there is a process group, transformers saves only on the first rank.
    own = folder / str(rank)
    models = {case: saved(own / case, tie_word_embeddings="untied" not in case) for case in CASES}
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    gc.collect = lambda *_: 0
    allow_fsdp_on_cpus()
    kinds = (rlsweep.trl.GRPOTrainer, trl.GRPOTrainer)
    runs = {case: [run(kind, case, own, models[case]()) for kind in kinds] for case in CASES}
    torch.save(runs, folder / f"runs_{rank}.pt")
    dist.destroy_process_group()
