"""Our loop for `generate` must not be told from transformers' own."""

import copy
import importlib
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from kernelloop.optimizer.packaging.package import package_files
from kernelloop.optimizer.plans import Plan
from kernelloop.optimizer.records import Recipe
from kernelloop.optimizer.workload.entries import EntryLog, installed
from kernelloop.optimizer.workload.own_loop import verified_loop
from kernelloop.runtime import sequences
from kernelloop.runtime.tensors.tree import leaves

from kernelloop.folders import write_folder

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 29, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 2}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES),
    "gemma2": hf.Gemma2Config(**SIZES, sliding_window=5),
    "lfm2": hf.Lfm2Config(**SIZES, full_attn_idxs=[1]),
    "gpt2": hf.GPT2Config(vocab_size=29, n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2),
}
ALL = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
_numbers = itertools.count()


class Streamer(list):
    put = list.append

    def end(self):
        self.append(None)


def generate(model, batch=2, seed=1, **settings):
    prompt = torch.randint(3, 29, (batch, 6), generator=torch.Generator().manual_seed(seed)).to(model.device)
    mask = (torch.arange(6) >= torch.arange(batch)[:, None]).long().to(model.device)
    return model.generate(prompt, attention_mask=mask, **{"max_new_tokens": 30, "pad_token_id": 0} | settings)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def twins(request, tmp_path, monkeypatch):
    """Gives the plain model, an accelerated one whose slots have been checked, and its package."""

    def twins(config=CONFIGS["llama"]):
        torch.manual_seed(0)
        plain = hf.AutoModelForCausalLM.from_config(config).eval().to(request.param)
        for weight in plain.parameters():
            weight.data.normal_(0, 0.3)
        with installed([log := EntryLog(plain, "")]):
            generate(plain, max_new_tokens=2), generate(plain, batch=1, max_new_tokens=2)
        entry = log.entry([]).model_copy(update={"generate_loop": verified_loop(plain)})
        plan, name = Plan(cuda_graphs=True, fixed_caches=True), f"own_loop{next(_numbers)}"
        write_folder(package_files([], Recipe(plan=plan, entries=[entry])), tmp_path / name)
        monkeypatch.syspath_prepend(tmp_path)
        package = importlib.import_module(name)
        sys.modules[f"{name}.runtime.fixed_caches"].SMALLEST_CAPACITY = 16
        ours = package.accelerate(copy.deepcopy(plain))
        for batch in (1, 2):
            generate(ours, batch, min_new_tokens=30)
        return plain, ours, package

    with torch.no_grad():
        yield twins


def agree(models, use):
    """Returns how often our loop ran."""
    plain, ours, *_ = models
    own, results = vars(ours)["generate"], []
    before = own.loops
    for model in (plain, ours):
        torch.manual_seed(1)
        results.append(dict(leaves([use(model), torch.rand(1), torch.rand(1, device=model.device)], "")))
    assert results[0].keys() == results[1].keys()
    for path, wanted in results[0].items():
        if torch.is_tensor(wanted):
            torch.testing.assert_close(
                results[1][path], wanted, atol=5e-4, rtol=5e-4, check_device="window" not in path
            )
        else:
            assert results[1][path] == wanted, path
    return own.loops - before


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_tokens_scores_caches_and_the_random_stream_are_the_same(twins, config):
    def use(model):
        sampled = [
            generate(model, batch, seed, do_sample=True, temperature=4.0, **ALL)
            for seed in range(4)
            for batch in (1, 2)
        ]
        assert len({each.sequences.shape[1] for each in sampled}) > 2  # They end at different steps.
        return [
            sampled,
            generate(model, min_new_tokens=30, **ALL),
            generate(model, 1, do_sample=True, num_return_sequences=2, top_p=0.8, no_repeat_ngram_size=2),
            generate(model, max_new_tokens=1, **ALL),
            generate(model, do_sample=True, temperature=4.0, eos_token_id=[2, 5, 40], min_length=11, **ALL),
            generate(model, do_sample=True, stopping_criteria=hf.StoppingCriteriaList([lambda ids, _: ids[:, -1] < 9])),
            (generate(model, do_sample=True, streamer=(seen := Streamer())), [*seen]),
        ]

    assert agree(twins(config), use) == 14


def test_the_cache_is_copied_only_when_it_changes_its_buffers(twins, monkeypatch):
    _, ours, package = twins()
    slots, copies = sys.modules[f"{package.__name__}.runtime.fixed_caches"].CacheSlot, []
    monkeypatch.setattr(slots, "hand_back", lambda *args, own=slots.hand_back: copies.append(own(*args)))
    before = package.graph_replays(ours)
    generate(ours, min_new_tokens=30)
    assert len(copies) == 2 and (ours.device.type == "cpu" or package.graph_replays(ours) - before >= 28)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_other_code_may_use_or_change_the_model_between_steps(twins, family):
    def use(model):
        def meddle(ids, scores):
            if ids.shape[1] == 9:
                seen.append(generate(model, seed=5, max_new_tokens=4))
            if ids.shape[1] == 12:
                model.model.layers[1].self_attn.v_proj.weight.mul_(2)
            if ids.shape[1] == 24:
                models[2].restore(model)
            return scores

        seen = []
        return generate(model, min_new_tokens=30, logits_processor=hf.LogitsProcessorList([meddle]), **ALL), seen

    models = twins(CONFIGS[family])
    assert agree(models, use) == 2
    assert "generate" not in vars(models[1])


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_threads_share_a_slot(twins, family):
    def use(model):
        with ThreadPoolExecutor(3) as pool:
            return [*pool.map(lambda seed: generate(model, seed=seed, **ALL), range(6))]

    assert agree(twins(CONFIGS[family]), use)


def test_other_settings_and_watchers_keep_the_stock_loop(twins):
    def use(model):
        found = [
            generate(model, generation_config=hf.GenerationConfig(num_beams=2)),
            generate(model, 1, prompt_lookup_num_tokens=2, streamer=(seen := Streamer())),
            generate(model, output_hidden_states=True, **ALL).sequences,
            generate(model, use_cache=False),
            generate(model, past_key_values=hf.DynamicCache()),
        ]
        with model.register_forward_hook(lambda *call: seen.append(call[2].past_key_values.get_seq_length())):
            return found, generate(model), [*seen]

    assert agree(twins(), use) == 0


def test_a_copy_generates_with_its_own_weights(twins):
    plain, ours, _ = twins()
    for duplicate in (copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        copies = [*map(duplicate, (plain, ours))]
        for model in copies:
            model.lm_head.weight.neg_()
        assert agree(copies, generate) == 1


def test_a_loop_that_differs_from_the_installed_one_is_not_verified(monkeypatch):
    model = hf.AutoModelForCausalLM.from_config(CONFIGS["llama"]).eval()
    assert verified_loop(model)
    assert not verified_loop(hf.AutoModelForCausalLM.from_config(CONFIGS["gpt2"]).train())
    monkeypatch.setattr(sequences._NoEndBefore, "__call__", lambda _, ids, scores: scores)
    assert not verified_loop(model)


def test_a_compile_that_another_thread_starts_changes_no_token(twins, monkeypatch):
    def use(model):
        def starts_compiling(ids, scores):
            patch.setattr(torch.compiler, "_is_compiling_flag", 12 < ids.shape[1] < 16)
            return scores

        with monkeypatch.context() as patch:
            processors = hf.LogitsProcessorList([starts_compiling])
            return generate(model, min_new_tokens=30, logits_processor=processors, **ALL)

    assert agree(twins(), use) == 1
