from collections import Counter

import pytest
import torch
from transformers import TopPLogitsWarper

from hp_sampling import Sampler, SamplingError
from hp_testkit.tiny import FAMILIES, HYBRIDS, VOCABULARY, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
STOPS = range(0, VOCABULARY, 13)
UNBATCHED = {"bloom", "minimax"}


def prompts_of(*lengths, shared=0):
    generator = torch.Generator().manual_seed(0)
    prefix, *own = (
        torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in (shared, *lengths)
    )
    return [prefix + ids for ids in own]


@torch.no_grad()
def plain_logprobs(model, prompt, tokens):
    logits = model.eval()(torch.tensor([prompt + tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)


def assert_greedy(model, prompts, completions, most):
    for prompt, (found,) in zip(prompts, completions, strict=True):
        expected = plain_logprobs(model, prompt, found.token_ids).max(-1)
        assert found.token_ids == expected.indices.tolist()
        assert found.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)
        *before, last = found.token_ids
        assert not set(before) & set(STOPS)
        assert found.finish_reason == ("stop" if last in STOPS else "length")
        assert last in STOPS or len(found.token_ids) == most
        assert found.text == TOKENIZER.decode(before if last in STOPS else found.token_ids)


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS])
def test_greedy_tokens_are_the_models_own(family):
    model = tiny_model(family, **{"floor_scale": 64} if family == "llama4_text" else {})
    sampler = Sampler(model, TOKENIZER, stop_token_ids=STOPS, max_batch_size=3)
    assert bool(sampler.unbatched) == (family in UNBATCHED), sampler.unbatched
    prompts = prompts_of(1, 20, 4, 11, 2, shared=2)
    assert_greedy(model, prompts, sampler.sample(prompts, max_new_tokens=12, temperature=0), 12)


LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 16,
    "rope_theta": 1e4,
    "factor": 32.0,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LONG_ROPE | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}}),
        ("llama4_text", {}),
    ],
)
def test_a_long_prompt_does_not_change_its_neighbours(family, changes):
    model, prompts = tiny_model(family, **changes), prompts_of(2, 30, 3, 3, 3)
    sampler = Sampler(model, TOKENIZER, stop_token_ids=STOPS)
    assert_greedy(model, prompts, sampler.sample(prompts, max_new_tokens=4, temperature=0), 4)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
def test_bf16_is_batched_and_near_fp32(family):
    model, prompts = tiny_model(family).bfloat16(), prompts_of(3, 14)
    sampler = Sampler(model, TOKENIZER, stop_token_ids=())
    completions = sampler.sample(prompts, max_new_tokens=12)
    assert not sampler.unbatched
    for prompt, (found,) in zip(prompts, completions, strict=True):
        expected = plain_logprobs(model.float(), prompt, found.token_ids)[range(12), found.token_ids]
        assert (torch.tensor(found.logprobs) - expected).abs().median() < 0.03


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (0.7, 0.6)])
def test_frequencies_follow_the_distribution(temperature, top_p):
    model, (prompt,), draws = tiny_model("qwen2", vocab_size=700), prompts_of(5), 20_000
    (completions,) = Sampler(model, TOKENIZER, max_batch_size=draws).sample(
        [prompt], draws, 1, temperature, top_p
    )
    own = plain_logprobs(model, prompt, [0])
    expected = TopPLogitsWarper(top_p)(None, own / temperature).softmax(-1)[0] * draws
    counts = torch.bincount(torch.tensor([one.token_ids[0] for one in completions]), minlength=700)
    assert not counts[expected == 0].any()
    often = expected >= 5
    chi_square, degrees = ((counts - expected) ** 2 / expected)[often].sum(), often.sum()
    assert abs(chi_square - degrees) < 4 * (2 * degrees) ** 0.5
    assert completions[0].logprobs == pytest.approx([own[0, completions[0].token_ids[0]].item()], abs=1e-5)


def test_positions_draw_independently():
    model = tiny_model("qwen2")
    model.lm_head.weight.data.zero_()
    ((found,),) = Sampler(model, TOKENIZER, stop_token_ids=()).sample(prompts_of(1), max_new_tokens=60)
    assert max(Counter(found.token_ids).values()) < 5


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_tokens_depend_on_the_seed_the_prompt_and_the_number_alone(family):
    model, prompts = tiny_model(family), prompts_of(3, 17, 9, shared=40)

    def tokens(prompts, n=3, seed=0, only=None, alone=False, **options):
        sampler = Sampler(model, TOKENIZER, stop_token_ids=STOPS, **options)
        vars(sampler).update({"_batching": "as if it had failed the trial"} if alone else {})
        return [[c.token_ids for c in some] for some in sampler.sample(prompts, n, 10, seed=seed, only=only)]

    expected = tokens(prompts)
    assert len({tuple(ids) for some in expected for ids in some}) == 9
    assert tokens(prompts, max_batch_size=2) == tokens(prompts, cache_bytes=1) == expected
    assert tokens(prompts, alone=True) == tokens(prompts[::-1])[::-1] == expected
    assert tokens(prompts, only=[1]) == [[], expected[1], []]
    assert tokens(prompts[:1] * 3, n=1) == [[ids] for ids in expected[0]]
    assert tokens(prompts, seed=1)[0] != expected[0]


def test_the_model_is_left_as_it_was_and_its_penalties_are_not_applied():
    for family in ("gpt2", "bloom"):
        model, prompts = tiny_model(family, resid_pdrop=0.5, hidden_dropout=0.5).train(), prompts_of(6)
        model.generation_config.repetition_penalty = 5.0
        state = torch.get_rng_state()
        found = Sampler(model, TOKENIZER, stop_token_ids=STOPS).sample(
            prompts, max_new_tokens=8, temperature=0
        )
        assert all(module.training for module in model.modules()) and torch.equal(
            state, torch.get_rng_state()
        )
        assert (model.config._attn_implementation, model.generation_config.repetition_penalty) == ("eager", 5)
        assert_greedy(model, prompts, found, 8)


def test_a_model_whose_batches_would_be_wrong_takes_generate():
    model, prompts = tiny_model("qwen2"), prompts_of(4, 9)
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    sampler = Sampler(model, TOKENIZER, stop_token_ids=STOPS)
    assert "differ" in sampler.unbatched
    assert_greedy(model, prompts, sampler.sample(prompts, max_new_tokens=6, temperature=0), 6)


def test_learned_positions_end_an_answer():
    sampler = Sampler(tiny_model("gpt2", max_position_embeddings=16), TOKENIZER, stop_token_ids=())
    assert [len(some[0].token_ids) for some in sampler.sample(prompts_of(15, 4))] == [1, 12]
    with pytest.raises(SamplingError, match=r"prompts\[1\] has 16 tokens"):
        sampler.sample(prompts_of(4, 16))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"prompts": [[]]}, r"prompts\[0\]"),
        ({"prompts": [[1], [VOCABULARY]]}, r"prompts\[1\]"),
        ({"prompts": ["text"]}, "token ids"),
        ({"n": 0}, "n=0"),
        ({"max_new_tokens": 1.5}, "max_new_tokens=1.5"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"top_p": 0}, "top_p=0"),
        ({"seed": "a"}, "seed"),
    ],
)
def test_a_bad_argument_is_named(options, said):
    with pytest.raises(SamplingError, match=said):
        Sampler(tiny_model("llama"), TOKENIZER).sample(**{"prompts": [[1]]} | options)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.5}])
def test_logits_that_are_not_finite_are_refused(options):
    model = tiny_model("qwen2")
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(SamplingError, match="not finite"):
        Sampler(model, TOKENIZER).sample([[1]], **options)
