"""A study must find out whether a decoder is right on a fixed cache, whatever a package's own trials would say."""

import secrets
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from kernelloop.optimizer.plans import obstacle_to, quick_plans
from kernelloop.optimizer.workload.entries import FixedCacheTap, taps_for
from kernelloop.optimizer.workload.loaded import LoadedWorkload
from kernelloop.optimizer.workload.survey import take_survey
from kernelloop.optimizer.workload.traffic import prompts_for

SIZES = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "fault"),
    [
        (hf.MistralConfig(**SIZES, intermediate_size=48, num_key_value_heads=2, sliding_window=200), None),
        (hf.MoshiConfig(**SIZES, ffn_dim=48, sliding_window=200), "off by"),
        (hf.GPTNeoConfig(**SIZES, attention_types=[[["global", "local"], 1]]), "off by"),
        (hf.OPTConfig(**SIZES, ffn_dim=48), "Wrong shape"),
        (hf.Lfm2Config(**SIZES, intermediate_size=48, num_key_value_heads=2, full_attn_idxs=[1]), None),
        (hf.RecurrentGemmaConfig(**SIZES, intermediate_size=48, block_types=["attention", "recurrent"]), "made twice"),
    ],
    ids=[
        "a masked window",
        "a window left to the cache",
        "a window by the capacity",
        "positions by the capacity",
        "a state in the cache",
        "a state in the model",
    ],
)
def test_a_model_that_goes_wrong_on_a_fixed_cache_gets_none(samples, config, fault):
    workload = LoadedWorkload(samples / "tiny_chat.py", samples, torch.device("cpu"), list, backward=False)
    workload.module.CONFIG, workload.model = config, hf.AutoModelForCausalLM.from_config(config).bfloat16().eval()
    for weight in workload.model.parameters():
        weight.data.normal_(0, 0.2)
    survey = take_survey(workload)
    obstacle = obstacle_to(quick_plans("cuda", survey)[0], "cuda", survey)
    assert fault in obstacle if fault else obstacle is None
    assert any(isinstance(each, FixedCacheTap) for each in taps_for(workload.model, survey)) == (not fault)
    assert len(survey.cover.prompts) == 5 and (fault or survey.entries[0].warm_up)


@pytest.mark.parametrize(("positions", "lengths"), [(128, [125]), (2048, [2045, 1024]), (1100, [1097]), (9000, [4096])])
def test_the_long_prompts_reach_the_last_position_and_leave_a_cache_half_empty(positions, lengths):
    model = SimpleNamespace(config=SimpleNamespace(max_position_embeddings=positions))
    assert [each.length for each in prompts_for(model, torch.device("cuda"))[4:]] == lengths


class Jittering(torch.nn.Linear):
    """Its last bits differ from call to call, as those of a sum by atomics do."""

    def forward(self, x):
        return super().forward(x) * (1 + secrets.randbelow(8) * 2**-23 * torch.eye(*x.shape)).roll(secrets.randbelow(9))


@pytest.mark.parametrize(("model", "has_state"), [(Jittering(64, 64), False), (torch.nn.BatchNorm1d(64), True)])
def test_runs_that_differ_by_rounding_alone_are_not_taken_for_state(samples, model, has_state):
    workload = LoadedWorkload(samples / "tiny_chat.py", samples, torch.device("cpu"), list, backward=False)
    workload.model, workload.module.run = (
        model,
        lambda model: [model(torch.randn(64, 64)), *map(torch.clone, model.buffers())],
    )
    survey = take_survey(workload)
    assert survey.obstacle is None
    assert (survey.restores_state, bool(survey.entries[0].warm_up)) == (has_state, not has_state)
