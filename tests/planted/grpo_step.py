"""Trainers with a fault, and one without."""

import torch
from trl import GRPOTrainer

from bench.workloads.grpo_step.implementations.trl_trainer import Trl

POINT = ["workload=grpo_step", "dtype=bf16", "model.num_hidden_layers=1", "model.vocab_size=256"]
POINT += ["batch_size=2", "workload.micro_batch=2", "workload.new_tokens=8", "workload.beta=0.1"]
POINT += ["workload.lengths_median=5", "workload.checkpointing=false"]


class Unpadded(Trl):
    """TRL would pad each tiny row to 256 tokens."""

    def settings(self, model):
        return super().settings(model) | {"pad_to_multiple_of": None}


class CountsPromptTokens(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        tokens = inputs["num_items_in_batch"] + self.args.generation_batch_size
        return super()._compute_loss(model, inputs | {"num_items_in_batch": tokens})


class DropsTheLastMicroBatch(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) * (not self.accelerator.sync_gradients)


class DetachesTheEmbedding(Unpadded):
    def adapt(self):
        super().adapt()
        embedding = self.model.get_input_embeddings()
        embedding.register_forward_hook(lambda module, inputs, output: output.detach())


class HalvesOneGain(Unpadded):
    def adapt(self):
        super().adapt()
        self.model.model.layers[0].input_layernorm.weight.register_hook(lambda grad: grad / 2)


class SkipsOneUpdate(Unpadded):
    def adapt(self):
        super().adapt()
        self.trainer.optimizer.param_groups[0]["params"].pop()


class KeepsItsMomentum(Unpadded):
    def reset(self):
        pass


class RemembersItsPrompts(Unpadded):
    kept = None

    def __call__(self, prompts, rewards):
        self.kept = self.kept or prompts
        return super().__call__(self.kept, rewards)


class EndsRowsEarly(Unpadded):
    def adapt(self):
        super().adapt()
        self.trainer.generation_config.max_new_tokens -= 1


class Scales(Unpadded):
    """Multiplies the loss by `factor` on every `period`th call."""

    def __init__(self, factor, period=1):
        super().__init__()
        self.factor, self.period = factor, period

    def adapt(self):
        super().adapt()
        state, compute = self.trainer.state, self.trainer.compute_loss
        self.trainer.compute_loss = lambda *arguments, **options: (
            compute(*arguments, **options)
            * (1 if (state.global_step + 1) % self.period else self.factor)
        )


FAULTS = {
    "normalises_each_micro_batch": Unpadded(loss_type="bnpo"),
    "normalises_each_row": Unpadded(loss_type="grpo"),
    "normalises_by_the_limit": Unpadded(loss_type="dr_grpo"),
    "counts_a_prompt_token_in_each_row": Unpadded(CountsPromptTokens),
    "five_percent_more": Scales(1.05),
    "drops_the_last_micro_batch": Unpadded(DropsTheLastMicroBatch),
    "has_no_kl_term": Unpadded(beta=0.0),
    "scales_its_advantages": Unpadded(scale_rewards="group"),
    "temperature_off_by_a_tenth": Unpadded(temperature=1.1),
    "detaches_the_embedding": DetachesTheEmbedding(),
    "halves_one_gain": HalvesOneGain(),
    "skips_one_update": SkipsOneUpdate(),
    "half_the_learning_rate": Unpadded(learning_rate=0.005),
    "keeps_its_momentum": KeepsItsMomentum(),
    "remembers_its_prompts": RemembersItsPrompts(),
    "ends_rows_early": EndsRowsEarly(),
    "every_fifth_call_nan": Scales(torch.nan, 5),
    "every_fifth_call_doubled": Scales(2, 5),
}
RIGHT = {"trl": Unpadded()}
