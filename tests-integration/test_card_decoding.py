"""Decoding on emulated cards: a token is one replay of a graph, and gives what the CPU gives."""

import sys
import warnings
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest
import torch

import hp_trainer
from card_jobs import APPS, job, lacks_only_extras, train_job
from hp_sampling import Sampler
from hp_sampling.engine.decoder import Decoder
from hp_testkit.cuda import Usage, counting, needs_emulator, run_on
from hp_testkit.tiny import tiny_model, tiny_tokenizer
from hp_text_sft.doctor.checks import all_checks
from runs import command, nested

pytestmark = needs_emulator
WAYS = {"greedy": {"temperature": 0}, "top_p": {"temperature": 0.8, "top_p": 0.9}}
RECORD = {"prompt_ids": [5, 9, 20], "completion_ids": [40, 41, 42, 43]}


def prompts(*lengths):
    return [[20 + (7 * length + 3 * at) % 100 for at in range(length)] for length in lengths]


class Seen(NamedTuple):
    """What the card was asked for. A step lasts until the engine's own step ends, so it has the download."""

    steps: list[Usage]
    captures: list[object]
    warnings: list[warnings.WarningMessage]

    @property
    def slower(self):
        return [str(one.message) for one in self.warnings if "slower" in str(one.message)]


@contextmanager
def watching():
    counted, decode, step, graph = ExitStack(), Decoder.step, Sampler.step, torch.cuda.graph

    def begin(*given):
        seen.steps.append(counted.enter_context(counting()))
        return decode(*given)

    def end(engine):
        with counted:
            return step(engine)

    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        seen = Seen([], [], caught)
        patch.setattr(Decoder, "step", begin)
        patch.setattr(Sampler, "step", end)
        patch.setattr(
            torch.cuda, "graph", lambda *given, **more: seen.captures.append(1) or graph(*given, **more)
        )
        yield seen


def assert_replayed(seen, captures):
    """Each step is one replay, and those that capture nothing ask for little else."""
    assert (len(seen.captures), seen.slower) == (captures, [])
    assert {used.launches["graph"] for used in seen.steps} == {1}
    costs = sorted((used.launches.total() - 1, used.waits.total()) for used in seen.steps)
    launches, waits = map(max, zip(*costs[: len(costs) - captures], strict=True))
    assert launches <= 10 and waits <= 1, costs
    return launches, waits


def answers_of_a_trainer(config, replays=False):
    """Sample in each way: at first, at other lengths, and after an update."""
    trainer, found = hp_trainer.Trainer(nested(config)), []

    def sample(way, lengths, tokens, captures):
        with watching() as seen:
            found.append([one for (one,) in trainer.sample(prompts(*lengths), 1, tokens, **WAYS[way])])
        assert lacks_only_extras(seen.slower), seen.slower
        if replays:
            costs = assert_replayed(seen, captures)
            print(way, lengths, f"{captures} captures; a token's other launches and waits: {costs}")

    for way in WAYS:
        sample(way, (3, 9, 5), 5, captures=1)
        sample(way, (70, 1, 31), 19, captures=0)
    trainer.forward_backward(trainer.encode([RECORD]))
    trainer.optimizer_step(lr=0.1)
    sample("greedy", (3, 9, 5), 5, captures=1)
    assert found[-1][0].logprobs != pytest.approx(found[0][0].logprobs, abs=1e-2)
    return [one for some in found for one in some]


def assert_same_answers(found, expected):
    assert [one.token_ids for one in found] == [one.token_ids for one in expected]
    torch.testing.assert_close(
        *([one.logprobs for one in some] for some in (found, expected)), rtol=0, atol=1e-4
    )


def in_both_precisions(config):
    """The card's own precision is the one whose launches matter, and fp32 the one that equals a CPU."""
    answers_of_a_trainer(config, replays=True)
    return answers_of_a_trainer(config | {"training.precision": "fp32"}, replays=True)


def trainer_config(kind, config, models, folder):
    config = job(kind, config, models, folder)[1]
    return {key: value for key, value in config.items() if not key.startswith(("data.", "output_dir"))}


def on_a_cpu(config):
    return answers_of_a_trainer(config | {"training.device": "cpu", "training.precision": "fp32"})


@pytest.mark.cards
@pytest.mark.parametrize("card", ["H100", "T4"])
@pytest.mark.parametrize("kind", ["sft", "windows", "hybrid", "moe", "lora", "qlora", "offload"])
def test_a_token_is_one_replay_and_equals_the_cpus(card, kind, config, models, tmp_path):
    config = trainer_config(kind, config, models, tmp_path)
    assert_same_answers(run_on(card, in_both_precisions, config), on_a_cpu(config))


def greedy(device, family="llama", hook=None, calls=((3, 9),), tokens=4):
    torch.manual_seed(0)
    model = tiny_model(family).to(device)
    if hook:
        model.model.norm.register_forward_hook(hook)
    sampler = Sampler(model, tiny_tokenizer(), stop_token_ids=())
    sampler.keeps_cache = True
    with watching() as seen:
        found = [one for some in calls for (one,) in sampler.sample(prompts(*some), 1, tokens, 0)]
    return found, seen


def replayed(*given):
    found, seen = greedy("cuda", *given)
    assert_replayed(seen, captures=1)
    return found


def test_a_token_is_one_replay_at_any_length():
    given = "llama", None, [(3, 9), (40, 17)]
    assert_same_answers(run_on("H100", replayed, *given), greedy("cpu", *given)[0])


@pytest.mark.cards
def test_a_graph_replays_the_interpreted_kernels():
    given = "gemma3_text", None, [(3, 9), (140, 15)]
    assert_same_answers(run_on("H100", replayed, *given, inductor=True), greedy("cpu", *given)[0])


def in_one_graph(*given):
    """Other launches are not bounded here, since each answer that ends has its states copied."""
    found, seen = greedy("cuda", *given)
    assert (len(seen.captures), {used.launches["graph"] for used in seen.steps}) == (1, {1})
    return found


@pytest.mark.cards
def test_a_smaller_batch_takes_the_graph_of_a_larger_one():
    given = "qwen3_5_text", None, [(3, 9, 4, 6, 8), (20, 2)], 7
    assert_same_answers(run_on("H100", in_one_graph, *given), greedy("cpu", *given)[0])


def reads_on_the_host(module, inputs, output):
    return output if output.abs().max().item() < 1e4 else output.clamp(-1e4, 1e4)


def differs_in_a_capture(module, inputs, output):
    """Only a captured step is negated, as if the graph had missed something that Python does."""
    return -output if torch.cuda.is_current_stream_capturing() else output


def falling_back(hook, with_triton):
    if not with_triton:
        del (
            sys.modules["hp_kernels.decoding.attention_cuda"],
            sys.modules["hp_kernels.decoding"].attention_cuda,
        )
        sys.modules["triton"] = None
    found, seen = greedy("cuda", "qwen3_5_text", hook, [(3, 9), (20, 2, 5)])
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    return found, seen.slower, len(seen.captures)


@pytest.mark.cards
@pytest.mark.parametrize(
    ("hook", "with_triton", "cause"),
    [
        (reads_on_the_host, True, "cannot be captured (operation not permitted when stream is capturing"),
        (differs_in_a_capture, True, "its replay gives other logits"),
        (None, False, "the kernel for paged attention is off on cuda:0"),
    ],
    ids=["a read on the host", "a wrong replay", "no Triton"],
)
def test_a_step_that_cannot_be_replayed_falls_back_with_one_line(hook, with_triton, cause):
    found, (line,), captures = run_on("H100", falling_back, hook, with_triton)
    assert cause in line and "\n" not in line and bool(captures) == with_triton
    assert_same_answers(found, greedy("cpu", "qwen3_5_text", None, [(3, 9), (20, 2, 5)])[0])


def train_and_answer(app, config, chats):
    run = config["output_dir"]
    with watching() as seen:
        assert not train_job(app, config)
    # Training frees the cache, and with it the graph, at each step.
    print("grpo", assert_replayed(seen, captures=config["training.train_iters"]))
    for words in (
        ["eval", run, "--data", chats, "generation.max_new_tokens=4"],
        ["chat", run, "--prompt", "Hello", "--max-new-tokens=4"],
    ):
        with watching() as seen:
            assert command(*words, app=APPS[app]) == 0
        print(words[0], len(seen.captures), assert_replayed(seen, captures=len(seen.captures)))


@pytest.mark.cards
@pytest.mark.parametrize(("card", "kind"), [("H100", "grpo"), ("T4", "grpo-kl-lora")])
def test_grpo_eval_and_chat_replay_their_steps(card, kind, config, models, tmp_path):
    run_on(card, train_and_answer, *job(kind, config, models, tmp_path), config["data.source"])


def doctors_remark(folder, can_capture):
    with pytest.MonkeyPatch.context() as patch:
        if not can_capture:
            patch.setattr("hp_sampling.engine.decoder.can_capture", lambda _: False)
        return next(check for check in all_checks() if check.name == "sample").run(folder)


@pytest.mark.cards
@pytest.mark.parametrize(("can_capture", "said"), [(True, "is replayed"), (False, "runs through Python")])
def test_doctor_says_whether_the_step_is_replayed(can_capture, said, tmp_path):
    assert run_on("H100", doctors_remark, tmp_path, can_capture).endswith(said)
