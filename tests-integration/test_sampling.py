"""`Trainer.sample` against plain transformers, on the weights that the Trainer exports."""

import pytest
import torch

import hp_graph_train
from hp_sampling.engine.model_runner import ModelRunner
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import tiny_tokenizer
from hp_trainer import InputError, Trainer
from hp_trainer.memory.fit import SamplingRoom
from runs import nested, sizes, train

slow = pytest.mark.slow
TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "And then?"}]
PROMPTS = ["Hi", "What is the longest river of them all?", TURNS]
LORA = {"lora.rank": 4}
NF4 = LORA | {"model.quantization": "nf4"}


def ids_of(prompt):
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return tiny_tokenizer().apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def trained_and_sampled(keys, chats, folder=None, graph=False):
    config = {"optimizer.lr": 0.05, "optimizer.eps": 0.01, "training.precision": "fp32"} | keys
    trainer = Trainer(nested(config), app=hp_graph_train.APP if graph else None)
    before = trainer.sample(PROMPTS, 2, 6)
    trainer.forward_backward(trainer.encode([{"messages": chat} for chat in chats[:3]]))
    trainer.sample(PROMPTS[:1], 1, 2)  # It must not disturb the gradients.
    trainer.optimizer_step()
    greedy, drawn = trainer.sample(PROMPTS, 1, 10, 0), trainer.sample(PROMPTS, 2, 6)
    flat = [one for some in drawn for one in some]
    records = [{"prompt_ids": one.prompt_ids, "completion_ids": one.token_ids} for one in flat]
    logprobs = trainer.logprobs(trainer.encode(records))
    if folder:
        trainer.export(folder)
    assert [some[0].token_ids for some in before] != [some[0].token_ids for some in drawn]
    return [one for (one,) in greedy], flat, logprobs


def case(family, ranks=1, *marks, **keys):
    keys = {key: value for group in keys.values() for key, value in group.items()}
    return pytest.param(family, ranks, keys, marks=marks, id="-".join([family, str(ranks), *keys]))


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        case("llama"),
        case("gemma2", 2),
        case("mixtral", 2, slow),
        case("qwen3_5_text", 2),
        case("bloom", 2, slow),
        case("gpt2", 1, a=LORA),
        case("llama", 1, a=LORA | {"model.new_tokens": ["<a>"], "model.activation_checkpointing": "offload"}),
        case("qwen3_moe", 2, a=NF4 | {"lora.experts": True}),
        case("qwen3_5_text", 1, slow, a=NF4),
        case("qwen2", 1, slow, a=NF4),
        case("qwen2", 2, slow, a={"fsdp_config.dp_shard_size": 1}),
        case("qwen3", 2, slow, a=sizes(tp=2) | LORA),
        case("llama", 2, slow, a=sizes(cp=2) | {"model.mtp_depth": 1}),
        case("llama", 2, slow, a={"fsdp_config.cpu_offload": True}),
        case("deepseek_v3", 2, a=sizes(pp=2)),
        case("mixtral", 4, slow, a=sizes(ep=2, tp=2)),
    ],
)
def test_samples_are_those_of_the_current_weights(family, ranks, keys, models, chats, tmp_path):
    given = (keys | {"model.name_or_path": models(family)}, chats, tmp_path / "export")
    everyones = run_ranks(ranks, trained_and_sampled, *given) if ranks > 1 else [trained_and_sampled(*given)]
    greedy, drawn, logprobs = everyones[0]
    assert all(theirs[:2] == (greedy, drawn) for theirs in everyones)
    model = oracle.load(tmp_path / "export")
    for prompt, found in zip(map(ids_of, PROMPTS), greedy, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)[
            0, len(prompt) :
        ]
        assert (found.prompt_ids, found.token_ids) == (prompt, expected.tolist())
    for found, expected in zip(drawn, logprobs, strict=True):
        assert found.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("graph", [False, pytest.param(True, marks=slow)])
def test_tokens_do_not_depend_on_the_batch_or_the_ranks(models, chats, graph):
    keys = {"model.name_or_path": models()}
    other = keys | {"generation.batch_size": 1} | ({"graph.inductor_mode": "off"} if graph else {})
    alone, shared = (
        trained_and_sampled(keys, chats)[1],
        run_ranks(2, trained_and_sampled, other, chats, None, graph)[1][1],
    )
    assert [one.token_ids for one in alone] == [one.token_ids for one in shared]


def test_bf16_samples_agree_with_the_trainer(models, chats):
    _, drawn, logprobs = trained_and_sampled(
        {"model.name_or_path": models(), "training.precision": "bf16"}, chats
    )
    gaps = torch.tensor([value for one in drawn for value in one.logprobs]) - torch.cat(logprobs)
    assert gaps.abs().mean() < 0.03


def test_the_step_and_the_seed_change_the_draws_and_the_weights_are_borrowed(models, chats):
    trainer = Trainer({"model": {"name_or_path": models()}, "training": {"precision": "fp32"}})

    def tokens(**options):
        return trainer.sample(["Hi"], max_new_tokens=8, **options)[0][0].token_ids

    first = tokens()
    assert tokens() == first != tokens(seed=1)
    trainer.forward_backward(trainer.encode([{"messages": chats[0]}]))
    trainer.optimizer_step(lr=0)
    assert tokens() != first
    sampling, name = trainer._sampling, "model.norm.weight"
    with sampling._whole.holding(sampling._weight) as model:
        assert model.get_parameter(name).data_ptr() == trainer.module.parameters.trainable[name].data_ptr()
    assert all(parameter.is_meta for parameter in model.parameters())


def test_the_cache_lasts_from_call_to_call_until_the_weights_may_change(models, chats, monkeypatch):
    trainer, read = Trainer({"model": {"name_or_path": models()}}), []
    prefill = ModelRunner.prefill
    trainer.sample(["Hi"], max_new_tokens=1)
    monkeypatch.setattr(
        ModelRunner,
        "prefill",
        lambda self, chunks, *rest: read.append(len(chunks[0].token_ids)) or prefill(self, chunks, *rest),
    )
    ((first,),) = trainer.sample([list(range(10, 50))], max_new_tokens=5)
    again = [first.prompt_ids + first.token_ids + [7, 8, 9]]
    trainer.sample(again, max_new_tokens=1)
    trainer.forward_backward(trainer.encode([{"messages": chats[0]}]))
    assert not trainer._sampling._sampler._batching.runner.cache.memory.numel()
    trainer.sample(again, max_new_tokens=1)
    trainer.optimizer_step()
    trainer.sample(again, max_new_tokens=1)
    assert read == [39, 3, len(again[0]) - 1, len(again[0]) - 1]


def test_an_answer_ends_before_a_stop_string(models):
    trainer = Trainer({"model": {"name_or_path": models()}})
    ((whole,),) = trainer.sample(["Hi"], max_new_tokens=30)
    stop = next(letter for letter in whole.text[4:] if letter.isascii())
    ((cut,),) = trainer.sample(["Hi"], max_new_tokens=30, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", NF4),
        ("qwen3_5_text", LORA),
        *(
            pytest.param(family, {}, marks=slow)
            for family in ("gemma3_text", "qwen3_moe", "granitemoe", "lfm2")
        ),
    ],
)
def test_a_step_is_replayed_with_no_python_between_its_kernels(family, keys, models, chats):
    model = models(family, hidden_size=64, intermediate_size=64)
    config = {"model.name_or_path": model, "training.precision": "fp32"}
    trainer = Trainer(nested(config | keys | {"optimizer.lr": 0.05}))
    for _ in range(2):
        found = [one for (one,) in trainer.sample(PROMPTS, max_new_tokens=14)]
        records = [{"prompt_ids": one.prompt_ids, "completion_ids": one.token_ids} for one in found]
        for one, expected in zip(found, trainer.logprobs(trainer.encode(records)), strict=True):
            assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        trainer.forward_backward(trainer.encode([{"messages": chats[0]}]))
        trainer.optimizer_step()
    replays = trainer._sampling._sampler._batch.decoder._replays.values()
    assert replays and not any(replay.in_torch for replay in replays)


def test_sampling_can_be_profiled_and_takes_the_cpu_s_kernel(models):
    trainer = Trainer({"model": {"name_or_path": models()}})
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.sample(["Hi"], max_new_tokens=2)
    assert "hp::attend" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("prompts", "options", "said"),
    [
        ("Hi", {}, "prompts is a str"),
        (TURNS, {}, "one conversation"),
        (["Hi", [*TURNS, {"role": "assistant", "content": "a"}]], {}, r"prompts\[1\]: its last turn"),
        ([3], {}, r"prompts\[0\]: it is no prompt"),
        (["Hi"], {"top_p": 2}, "top_p=2"),
    ],
)
def test_a_bad_call_is_named(models, prompts, options, said):
    with pytest.raises(InputError, match=said):
        Trainer({"model": {"name_or_path": models()}}).sample(prompts, **options)


def without_room(config):
    with pytest.MonkeyPatch.context() as patch:
        real = SamplingRoom.of
        patch.setattr(SamplingRoom, "of", lambda *given: SamplingRoom(1000, real(*given).copy))
        with pytest.raises(InputError, match="sample needs the whole model on each device"):
            Trainer(nested(config)).sample(["Hi"])
        with pytest.raises(InputError, match="eval.metrics needs the whole model"):
            train(config | {"eval.metrics": ["chrf"]})
        return train(config | {"monitor.eval_answers": 2}).status


def test_a_model_that_does_not_fit_one_device_is_refused_and_its_glimpses_take_the_host(config):
    assert run_ranks(2, without_room, config | {"data.eval_fraction": 0.2}) == ["finished"] * 2
    assert (config["output_dir"] / "answers.json").exists()
