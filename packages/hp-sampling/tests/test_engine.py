"""The engine against plain transformers, with every page that holds nothing made NaN."""

import copy
import random
import warnings

import pytest
import torch

from hp_kernels import PAGE
from hp_sampling import Engine, Prompt, Request, Sampler, SamplingError
from hp_sampling.engine.kv_cache import KeyValueCache
from hp_testkit.tiny import FAMILIES, HYBRIDS, VOCABULARY, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
KINDS = ["llama", "gemma2", "qwen3_moe", "qwen3_5_text"]
OTHERS = [pytest.param(one, marks=pytest.mark.slow) for one in (*FAMILIES, *HYBRIDS) if one not in KINDS]


@pytest.fixture(autouse=True)
def new_pages_hold_nan_and_captures_come_soon(monkeypatch):
    monkeypatch.setattr("hp_sampling.engine.decoder._PATIENCE_ON_A_CPU", 3)
    resize = KeyValueCache.resize

    def poisoned(self, pages, kept):
        resize(self, pages, kept)
        self.memory[kept:] = 0xFF

    monkeypatch.setattr(KeyValueCache, "resize", poisoned)


def engine_of(model, pages=None, chunk=None, **options):
    engine = Engine(model, TOKENIZER, stop_token_ids=(), **options)
    if not engine.unbatched:
        scheduler = engine._batched().scheduler
        scheduler.limits = scheduler.limits._replace(pages=pages or scheduler.limits.pages)
        engine._batch._chunk = chunk or engine._batch._chunk
        engine._batch._size = min(engine._batch._size, scheduler.limits.pages)
    return engine


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=count)


def greedy(ids, most=6, **options):
    return Request(Prompt(ids), max_new_tokens=most, temperature=0, **options)


def finish(engine, *requests):
    generations = [one for request in requests for one in engine.submit(request)]
    while engine.unfinished:
        engine.step()
    return generations


@torch.no_grad()
def assert_plain(generation, models):
    """`models` has the one that was current for each token."""
    prompt, found = generation.request.prompt.token_ids, generation.token_ids
    ids = torch.tensor([prompt + found])
    by_model = {one: one.eval()(ids, use_cache=False).logits[0, len(prompt) - 1 :] for one in set(models)}
    for at, model in enumerate(models):
        logprobs = by_model[model][at].log_softmax(-1)
        assert logprobs[found[at]] >= logprobs.max() - 1e-4
        assert generation.logprobs[at] == pytest.approx(logprobs[found[at]].item(), abs=2e-4)


def count_tokens(model):
    read = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, x: read.append(x[0].shape[1]) if len(x[0]) == 1 else None)
    return read


@pytest.mark.parametrize("family", [*KINDS, *OTHERS])
def test_no_request_sees_a_stale_or_a_strangers_page(family):
    """Requests arrive, share prefixes, are cancelled and lose their pages, while the weights change."""
    model = tiny_model(family, **{"floor_scale": 256} if family == "llama4_text" else {})
    versions, draw = [copy.deepcopy(model)], random.Random(1)
    engine, seen, texts = engine_of(model, pages=11, chunk=13, max_batch_size=5), {}, [tokens(40)]
    scheduler, preempted, returned = engine._batch and engine._batch.scheduler, 0, []
    for step in range(1000):
        for _ in range(draw.choice([0, 0, 0, 1, 2]) if step < 60 else 0):
            start = draw.choice(texts)[: draw.choice([0, 5, PAGE, 37, 60])]
            request = greedy(
                start + tokens(draw.choice([1, 1, 4, 20]), step),
                draw.choice([1, 3, 9, 20, 60]),
                n=draw.choice([1, 1, 2]),
            )
            seen.update(
                {one: [] for one in engine.submit(request, lambda one: seen[one].append(versions[-1]))}
            )
        if seen and draw.random() < 0.12:
            engine.cancel(draw.choice(list(seen)))
        if step in (25, 50):
            for parameter in model.parameters():
                parameter.data += 0.02 * torch.randn(parameter.shape, generator=torch.manual_seed(step))
            versions.append(copy.deepcopy(model))
            engine.weights_changed()
            if scheduler:
                engine._batching.runner.cache.memory[:] = 0xFF
        decoding = set(scheduler.decoding if scheduler else ())
        for one in engine.step():
            returned.append(one)
            texts.append(one.request.prompt.token_ids + one.token_ids)
        if scheduler:
            preempted += len(decoding & set(scheduler.waiting))
            engine._batching.runner.cache.memory[scheduler.pages._free] = 0xFF
        if step >= 60 and not engine.unfinished:
            break
    assert sorted(map(id, returned)) == sorted(map(id, seen)) and not any(one.error for one in seen)
    for generation, models in seen.items():
        assert_plain(generation, models)
        assert len(models) == generation.request.max_new_tokens or not generation.finish_reason
    if scheduler:
        assert (
            preempted
            and any(one.cached_tokens for one in seen)
            and not all(one.finish_reason for one in seen)
        )
        assert scheduler.pages.available == scheduler.pages.size - 1 == 10
        assert engine._batch.decoder.fallback is None


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_a_next_turn_reads_only_its_new_tokens(family):
    model = tiny_model(family)
    plain, engine = copy.deepcopy(model), engine_of(model)
    (first,) = finish(engine, greedy(tokens(21), 9))
    read = count_tokens(model)
    (second,) = finish(engine, greedy(tokens(21) + first.token_ids + tokens(7, 1)))
    assert second.cached_tokens == 29 and read[0] == 7
    assert_plain(second, [plain] * 6)


def test_prompts_that_come_together_compute_what_they_share_once():
    model = tiny_model("qwen2")
    engine, read = engine_of(model), count_tokens(model)
    own = [[100 + size, *tokens(size, size)] for size in (4, 9, 6)]
    finish(engine, *(greedy(tokens(30) + ids, 1, n=3) for ids in own))
    assert sum(size for size in read if size > 1) == 30 + 4 + 9 + 6


def test_a_hybrid_learns_where_its_prompts_part():
    model = tiny_model("qwen3_5_text")
    plain = copy.deepcopy(model)
    found = finish(engine_of(model), *(greedy([*tokens(50), 100 + at, 7, 8]) for at in range(3)))
    assert [one.cached_tokens for one in found] == [0, 0, 50]
    assert_plain(found[2], [plain] * 6)


def test_a_long_prompt_is_read_between_the_others_tokens():
    engine = engine_of(tiny_model("llama"), chunk=20)
    short = engine.submit(greedy([5], 50, n=8))
    (long,) = engine.submit(greedy(tokens(200), 1))
    while not long.ended:
        engine.step()
    assert [len(one.token_ids) for one in short] == [10] * 8


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_caches_keep_to_their_bound_unless_one_sequence_needs_more(family):
    model, bound = tiny_model(family), 100_000
    engine = Engine(model, TOKENIZER, stop_token_ids=(), cache_bytes=bound)
    finish(engine, *(greedy(tokens(60, seed), 10) for seed in range(20)))
    runner, snapshots = engine._batching.runner, engine._batch.scheduler._snapshots._saved.values()
    held = sum(
        one.nbytes for some in ([runner.cache.memory], runner.rows.tensors, *snapshots) for one in some
    )
    assert 0.7 * bound < held <= bound
    (alone,) = finish(Engine(model, TOKENIZER, stop_token_ids=(), cache_bytes=1), greedy(tokens(70), 20))
    assert_plain(alone, [model] * 20)


def test_each_request_has_settings_of_its_own():
    model = tiny_model("qwen2")
    requests = [
        greedy(tokens(5), top_logprobs=3),
        Request(Prompt(tokens(5)), 2, 9, 0.7, seed=3),
        Request(Prompt(tokens(8)), 1, 4, 1.3, 0.5, top_logprobs=1),
    ]
    together = finish(engine_of(model), *requests)
    alone = [one for request in requests for one in finish(engine_of(model), request)]
    assert [one.token_ids for one in together] == [one.token_ids for one in alone]
    expected = model(torch.tensor([tokens(5)])).logits[0, -1].log_softmax(-1).topk(3)
    ids, logprobs = zip(*together[0].top_logprobs[0], strict=True)
    assert list(ids) == expected.indices.tolist() and logprobs == pytest.approx(
        expected.values.tolist(), abs=1e-4
    )
    assert [len(top) for top in together[3].top_logprobs] == [1] * 4


def test_an_answer_ends_before_a_stop_string():
    sampler = Sampler(tiny_model("qwen2"), TOKENIZER, stop_token_ids=())
    ((whole,),) = sampler.sample([tokens(4)], max_new_tokens=60)
    at = next(at for at in range(8, 50) if whole.text[at : at + 2].isascii())
    stop = whole.text[at : at + 2]
    ((cut,),) = sampler.sample([tokens(4)], max_new_tokens=60, stop=["never said", stop])
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert TOKENIZER.decode(cut.token_ids) == cut.text + stop
    with pytest.raises(SamplingError, match="stop="):
        sampler.sample([[1]], stop=[""])


def test_a_sampler_answers_from_the_current_weights_unasked():
    model = tiny_model("llama")
    sampler = Sampler(model, TOKENIZER, stop_token_ids=())
    sampler.sample([tokens(40)], max_new_tokens=5)
    model.model.layers[0].self_attn.v_proj.weight.data *= -1
    model.model.norm.register_forward_hook(lambda *given: given[2] * 2)
    expected = Sampler(model, TOKENIZER, stop_token_ids=()).sample([tokens(40)], max_new_tokens=5)
    assert sampler.sample([tokens(40)], max_new_tokens=5) == expected


def test_new_weights_in_other_memory_take_no_new_capture():
    model = tiny_model("qwen3")
    engine = engine_of(model)
    finish(engine, greedy(tokens(9)))
    replays = dict(engine._batch.decoder._replays)
    engine.release()
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.1
    (found,) = finish(engine, greedy(tokens(30)))
    assert replays and engine._batch.decoder._replays == replays
    assert_plain(found, [model] * 6)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, "hidden"])
def test_a_step_that_cannot_be_replayed_falls_back_with_one_line(read):
    model = tiny_model("lfm2")

    def scaled(_, __, out):
        # A read that no recorder sees is baked into the capture, and only the check can find it.
        with torch._C.DisableTorchFunction():
            hidden = out.flatten()[:1].numpy()[0] if read == "hidden" else None
        number = read(out.flatten()[0]) if hidden is None else float(hidden)
        return out + (number - out.flatten()[0])

    plain = copy.deepcopy(model)
    model.model.embed_tokens.register_forward_hook(scaled)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        (found,) = finish(engine_of(model), greedy(tokens(9), 12))
    (line,) = (str(one.message) for one in said)
    assert "slower" in line and ("other logits" if read == "hidden" else "on the host") in line
    assert_plain(found, [plain] * 12)


def test_one_failing_request_leaves_the_others_their_answers():
    model = tiny_model("qwen2")
    model.model.embed_tokens.weight.data[7] = torch.nan
    unreadable = Request(Prompt([5, 6], lambda: open("/no such image")))  # noqa: PTH123, SIM115
    engine = engine_of(model)
    good, poisoned, unread = finish(engine, greedy([8, 9, 10], 3), greedy([8, 7, 10]), unreadable)
    assert "not finite" in str(poisoned.error) and isinstance(unread.error, OSError)
    assert_plain(good, [model] * 3)


def test_the_engine_goes_on_after_a_step_has_raised():
    model = tiny_model("llama")
    engine = engine_of(model)
    (lost,) = engine.submit(greedy(tokens(20)), lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.step()
    assert isinstance(lost.error, ZeroDivisionError) and not engine.unfinished
    assert_plain(finish(engine, greedy(tokens(20)))[0], [model] * 6)


def test_prompts_that_trickle_in_beside_a_large_batch_share_passes():
    model = tiny_model("qwen2")
    engine, read = engine_of(model), count_tokens(model)
    engine.submit(greedy([5], 30, n=40))
    late = []
    for step in range(20):
        late += engine.submit(greedy([100 + step, *tokens(4, step)], 20))
        engine.step()
    assert all(one.token_ids for one in late[:14]) and len([size for size in read if size > 1]) <= 4
