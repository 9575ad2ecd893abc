"""Every entry of the workload, with its real library, on the cases that have broken others."""

from dataclasses import replace
from functools import cache, partial
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench import Unavailable
from bench.run.plan import plan_points
from bench.run.worker.implementation import Implementation
from bench.workloads.grpo_loss.objective import Batch, Objective
from rlsweep import fused_grpo_loss
from tests.oracle import assert_close, make_inputs, run, true_logps, truth, with_bias, with_policies
from tests.planted import only

OFF_BY_DEFAULT = ["chunked_compiled", "liger_scaled_ce", "fused_logprobs"]
ANYWHERE = ["eager", "compiled", "trl_chunked", "chunked_compiled_step", "liger", "fused"]
GPU_ONLY = ["liger_triton", "cce"]
USUAL = Objective(1.0, 0.2, 0.2, 0.0, "grpo", "token", 11, 19)
CASES = {
    "temperature": ([5, 8], {"temperature": 0.7}),
    "one_row_masked": ([0, 6], {"beta": 0.1}),
    "all_rows_masked": ([0, 0], {"beta": 0.1}),
    "kl": ([8, 8], {"beta": 0.3}),
    "uneven_clip": ([8, 8], {"epsilon_low": 0.5, "epsilon_high": 0.02}),
    "sequence": ([3, 8], {"importance_level": "sequence"}),
    **{kind: ([1, 7], {"loss_type": kind}) for kind in ("grpo", "bnpo", "dr_grpo", "dapo")},
}


@cache  # planning takes longer than a case
def entry_of(name):
    (entry,) = plan_points(["model=tiny", f"only={name}"], multirun=False)[0].entries
    if "chunked" in name:
        entry.config["chunk"] = 128
    return entry


def loss_of(name, objective, drop_masked, **options):
    implementation = Implementation(entry_of(name))

    def loss(given):
        batch = Batch(**given, drop_masked=drop_masked)
        implementation.step("setup", batch, objective)
        return implementation.function(batch, objective, **options)

    return loss


@pytest.mark.parametrize("drop_masked", [True, False])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "name",
    [*ANYWHERE, *OFF_BY_DEFAULT, "liger_triton", pytest.param("cce", marks=pytest.mark.gpu)],
)
def test_case(name, case, drop_masked):
    lengths, settings = CASES[case]
    objective = replace(USUAL, **settings)
    device, dtype, tolerance = ("cpu", torch.float32, 1e-4)  # Triton's kernels are interpreted
    if name in GPU_ONLY and torch.cuda.is_available():
        device, dtype, tolerance = ("cuda", torch.bfloat16, 4e-2)
    inputs = with_policies(make_inputs(lengths, dtype=dtype, device=device), objective.temperature)
    # Unequal, or the rows' losses cancel and 16-bit rounding is all that is left.
    inputs["advantages"] = torch.tensor([1.5, -0.3], device=device)
    # Compiling each case would take many minutes; the launches below use the compiler.
    with torch.compiler.set_stance("force_eager"):
        found = run(loss_of(name, objective, drop_masked), inputs)
    assert_close(found, truth(inputs, **vars(objective)), tolerance)


LACKING = {"liger": ["softcap"], "liger_scaled_ce": ["bias", "softcap"], "cce": ["bias"]}


@pytest.mark.parametrize("extras", [[], ["bias"], ["softcap"]], ids=str)
@pytest.mark.parametrize("name", [*ANYWHERE, *OFF_BY_DEFAULT, *GPU_ONLY, "fused_no_tma"])
def test_a_heads_transforms_are_applied_or_refused(name, extras):
    objective = replace(USUAL, temperature=0.7)
    head = {"logit_scale": 0.5, "softcap": 2.0 if "softcap" in extras else None}
    device = "cuda" if name in GPU_ONLY and torch.cuda.is_available() else "cpu"
    is_narrow = name == "cce" or device == "cuda"
    inputs = make_inputs(
        [5, 8], dtype=torch.bfloat16 if is_narrow else torch.float32, device=device
    )
    inputs = with_policies(with_bias(inputs) if "bias" in extras else inputs, 0.7, **head)
    inputs["advantages"] = torch.tensor([1.5, -0.3], device=device)
    options = {"impl": "torch_compile"} if (name, device) == ("cce", "cpu") else {}
    loss = loss_of(name, objective, True, **options)
    if set(extras) & set(LACKING.get(name, [])):
        with pytest.raises(Unavailable, match=f"takes no {extras[0]}"):
            loss(inputs | head)
        return
    with torch.compiler.set_stance("force_eager"):
        found = run(loss, inputs | head)
    assert_close(found, truth(inputs, **vars(objective), **head), 4e-2 if is_narrow else 1e-4)


@pytest.mark.parametrize("case", ["kl", "sequence", "uneven_clip", "bnpo", "dr_grpo", "dapo"])
def test_the_objective_is_that_of_trls_trainer_without_its_kl_correction(case):
    lengths, settings = CASES[case]
    objective, inputs = replace(USUAL, **settings), make_inputs(lengths)
    expected = trls_result(inputs, objective, use_bias_correction_kl=False)
    assert_close(run(loss_of("eager", objective, True), inputs), expected, 1e-4)


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_our_kernel_has_trls_kl_correction_and_advantages_for_each_token(level):
    objective, inputs = replace(USUAL, beta=0.3, importance_level=level), make_inputs([3, 8])
    inputs["advantages"] = torch.linspace(-1, 2, 16).flip(0).view(2, 8)
    settings = vars(objective) | {"use_bias_correction_kl": True}
    found = run(lambda given: fused_grpo_loss(**given, **settings).loss, inputs)
    assert_close(found, trls_result(inputs, objective, use_bias_correction_kl=True), 1e-4)


def trls_result(inputs, objective, **arguments):
    from trl import GRPOTrainer

    trainer = MagicMock(
        **vars(objective), importance_sampling_level=objective.importance_level,
        top_entropy_quantile=1, current_gradient_accumulation_steps=1, use_vllm=False,
        off_policy_mask_threshold=None, _entropy_bonus_enabled=False, aux_loss_enabled=False,
        args=MagicMock(**arguments, delta=None, steps_per_generation=1),
    )  # fmt: skip
    trainer.accelerator.num_processes = 1
    trainer.accelerator.gather = trainer.accelerator.reduce = lambda value, *_, **__: value

    def trls_loss(given):
        logps = true_logps(given)
        trainer._get_per_token_logps_and_entropies.return_value = logps, logps.detach(), None
        batch = {
            **dict.fromkeys(["prompt_ids", "completion_ids"], given["token_ids"]),
            **dict.fromkeys(["prompt_mask", "completion_mask"], given["mask"]),
            **{f"{name}_per_token_logps": given[f"{name}_logps"] for name in ("old", "ref")},
            "advantages": given["advantages"],
            "num_items_in_batch": torch.tensor(objective.num_items_in_batch),
        }
        return GRPOTrainer._compute_loss(trainer, None, batch)

    return run(trls_loss, inputs)


def test_cce_is_given_an_entrys_keywords_and_names_the_remedy_for_one_it_lacks(monkeypatch):
    from bench.workloads.grpo_loss.implementations import cce

    inputs = with_policies(make_inputs([5, 8], dtype=torch.bfloat16), 1.0)
    inputs["advantages"] = torch.tensor([1.5, -0.3])

    def loss(given, **options):
        return cce.loss(Batch(**given), USUAL, **options)

    with torch.compiler.set_stance("force_eager"):  # of its kinds, only this runs on a CPU
        found = run(partial(loss, impl="torch_compile"), inputs)
    assert_close(found, truth(inputs, **vars(USUAL)), 4e-2)
    monkeypatch.setattr(cce, "KEYWORDS", cce.KEYWORDS - {"accum_e_fp32"})
    with pytest.raises(Unavailable, match=r"takes no accum_e_fp32; for the newest: pip install"):
        loss(inputs, accum_e_fp32=True)


@pytest.mark.parametrize("autocast", [True, False])
def test_ligers_backward_gemms_are_in_16_bits_under_autocast(autocast):
    from bench.workloads.grpo_loss.implementations.liger import FusedLinear

    liger = FusedLinear(chunk=1, compiled=False, autocast=autocast)
    liger.setup(None, USUAL)
    inputs = with_policies(make_inputs([5, 8], dtype=torch.bfloat16), 1.0)
    with GemmTypes() as gemms:
        run(lambda given: liger(Batch(**given), USUAL), inputs)
    assert (torch.float32 in gemms.seen) != autocast and gemms.seen


class GemmTypes(TorchDispatchMode):
    seen = frozenset()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten.mm.default:
            self.seen |= {arguments[0].dtype}
        return function(*arguments, **keywords or {})


def test_every_cpu_implementation_passes_in_a_launch(launch):
    names = [*ANYWHERE, *OFF_BY_DEFAULT]
    chunks = [f"workload.implementations.{name}.chunk=1024" for name in names if "chunked" in name]
    settings = ["workload.beta=0.1", "workload.temperature=0.7", "workload.ragged=true"]
    launched = launch(only(*names, *GPU_ONLY), *chunks, *settings, "measure.samples=2")
    assert launched.code == 0
    assert {row["implementation"]: row["status"] for row in launched.rows} == {
        **dict.fromkeys(names, "ok"),
        **dict.fromkeys(GPU_ONLY, "unavailable"),
    }
    assert not any("recompiled" in row["flags"] for row in launched.rows)
    assert launched.results()[0]["implementations"]["compiled"]["compile_ms"] > 0
