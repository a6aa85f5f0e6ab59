"""Short steps as CUDA graphs on an emulated card, against the same job on a CPU."""

import random
import string
from contextlib import ExitStack

import pytest
import torch

import hp_trainer
from card_jobs import LORA, NF4, Kind, assert_close_runs, job, on_cpu, train_job
from hp_testkit import oracle
from hp_testkit.cuda import counting, needs_emulator, run_on, run_ranks_on
from hp_trainer.trainer import replay
from runs import nested

pytestmark = needs_emulator
KINDS = {
    "full": Kind({"loss.z_loss": 1e-3}),
    "lora": Kind(LORA, "qwen3"),
    "windows": Kind({}, "gemma3_text"),
    "qlora": Kind(NF4, "mistral"),
    "graph": Kind({"graph.inductor_mode": "off"}, app="hp-graph-train"),
    "graph-qlora": Kind(NF4 | {"graph.inductor_mode": "off"}, "mistral", "hp-graph-train"),
}
# With three records a step, the first six steps are padded to 192 tokens, and the others to 256 or 192.
TOTALS = (130, 190, 160, 192, 140, 171, 200, 250, 222, 150, 256, 240, 135, 180, 129)
TEMPLATE_TOKENS = 21


def short_job(kind, config, models, folder):
    """Each step's records have other lengths, and so other bounds, targets and weights."""
    app, config = job(kind, config, models, folder)
    rng, chats = random.Random(0), []
    for total in TOTALS:
        cuts = sorted(rng.sample(range(25, total - 25, 25), 2))
        for length in (cuts[0], cuts[1] - cuts[0], total - cuts[1]):
            text = "".join(rng.choices(string.ascii_letters, k=length - TEMPLATE_TOKENS))
            at = rng.randrange(1, len(text))
            chats.append(
                [{"role": "user", "content": text[:at]}, {"role": "assistant", "content": text[at:]}]
            )
    del config["training.micro_batch_tokens"]
    source = oracle.write_chats(folder / "short.jsonl", chats)
    return app, config | {"data.source": source, "training.global_batch_size": 3, "optimizer.lr": 1e-3}


def train_and_count(app, config):
    """Return the warnings, whether each step ran no module's Python, and what the last asked of the card."""
    used, counted, ran, replayed = [], ExitStack(), [], []

    def watch(event):
        if isinstance(event, hp_trainer.StepEnded):
            counted.close()
            replayed.append(not ran)
            ran.clear()
            used.append(counted.enter_context(counting()))

    real = replay.EagerEngine.learn_from
    with pytest.MonkeyPatch.context() as patch, counted:
        patch.setattr(replay.EagerEngine, "learn_from", lambda *given: ran.append(1) or real(*given))
        said = train_job(app, config | {"training.callbacks": [watch]})
    return said, [step for step, is_replayed in enumerate(replayed, 1) if is_replayed], used[-2:-1]


# A size is captured when it comes for the third time.
REPLAYED = [4, 5, 6, 10, 11, 12, 13, 14, 15]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "lora" else pytest.mark.cards) for kind in KINDS]
)
def test_replayed_steps_equal_the_cpus(kind, config, models, tmp_path):
    app, config = short_job(KINDS[kind], config, models, tmp_path)
    said, steps, (last,) = run_on("H100", train_and_count, app, config)
    assert (said, steps) == ([], REPLAYED)
    assert (last.launches["graph"], last.waits.total()) == (1, 1)
    assert last.launches.total() <= 100, last.launches
    assert_close_runs(config["output_dir"], on_cpu(app, config), "bf16")


@pytest.mark.cards
def test_a_capture_compiles_nothing_anew(config, models, tmp_path):
    app, config = short_job(KINDS["lora"], config, models, tmp_path)
    config |= {"training.train_iters": 4}
    assert run_on("H100", graphs_compiled_after_step_1, app, config, inductor=True) == ([], [4], 0)


def graphs_compiled_after_step_1(app, config):
    real, counts = replay.ReplayingEngine.forward_backward, []

    def counted(*given):
        output = real(*given)
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return output

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay.ReplayingEngine, "forward_backward", counted)
        patch.setattr(
            "hp_parallel.compiled._BACKEND", "aot_eager"
        )  # No graph of Triton's kernels is emulated.
        said, steps, _ = train_and_count(app, config)
    assert counts[0] > 1
    return said, steps, counts[-1] - counts[0]


@pytest.mark.cards
def test_a_resumed_run_has_other_graphs_and_the_same_weights(config, models, tmp_path):
    app, config = short_job(Kind({}), config, models, tmp_path)
    assert run_on("H100", train_and_count, app, config)[:2] == ([], REPLAYED)
    parts = config | {"output_dir": tmp_path / "parts"}
    for stop in ({"training.stop_at_step": 4}, {}):
        assert run_on("H100", train_job, app, parts | stop) == []
    whole, resumed = (oracle.read_run(one["output_dir"]).weights for one in (config, parts))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.cards
def test_replicas_replay_their_own_steps(config, models, tmp_path):
    app, config = short_job(Kind({"lora.rank": 2}), config, models, tmp_path)
    (said, steps, _), (said_by_the_other, *_) = run_ranks_on("H100", 2, train_and_count, app, config)
    assert steps and not (said or said_by_the_other)
    assert_close_runs(config["output_dir"], on_cpu(app, config), "bf16")


def with_a_value_from_the_host(app, config):
    """Each step's loss is scaled by a number that Python takes from its tokens."""
    real = replay.ModelWithLoss.forward

    def forward(model, inputs):
        loss = real(model, inputs)
        return loss._replace(total=loss.total * float(inputs.whole_ids.any()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay.ModelWithLoss, "forward", forward)
        return train_and_count(app, config)[:2]


def with_a_read_on_the_host(app, config):
    def check(module, inputs, output):
        if isinstance(module, torch.nn.Embedding):
            assert output.isfinite().all()

    with torch.nn.modules.module.register_module_forward_hook(check):
        return train_and_count(app, config)[:2]


FAULTS = {with_a_value_from_the_host: "its replay gives other results", with_a_read_on_the_host: "capturing"}


@pytest.mark.cards
@pytest.mark.parametrize("fault", FAULTS)
def test_a_step_that_cannot_be_replayed_falls_back_with_one_line(fault, config, models, tmp_path):
    app, config = short_job(KINDS["lora"], config, models, tmp_path)
    (line,), steps = run_on("H100", fault, app, config)
    assert line.startswith("CUDA graphs are off") and FAULTS[fault] in line and not steps
    assert_close_runs(config["output_dir"], on_cpu(app, config), "bf16")


@pytest.mark.cards
def test_attention_that_flash_cannot_do_is_not_replayed(config, models, tmp_path):
    app, config = short_job(Kind({}, "gemma2"), config, models, tmp_path)
    assert run_on("H100", train_and_count, app, config)[:2] == ([], [])
    assert_close_runs(config["output_dir"], on_cpu(app, config), "bf16")


def gradient_norms_of_two_rounds(config):
    trainer = hp_trainer.Trainer(nested(config))
    samples, norms = trainer.encode([{"instruction": "a", "output": string.ascii_letters}]), []
    for rounds in (1, 1, 1, 1, 2):
        for _ in range(rounds):
            trainer.forward_backward(samples)
        norms.append(trainer.optimizer_step(lr=0.0).grad_norm)
    return norms


@pytest.mark.cards
def test_a_second_round_adds_to_a_replayed_one(models):
    first, *_, replayed, twice = run_on(
        "H100", gradient_norms_of_two_rounds, {"model.name_or_path": models()}
    )
    assert (replayed, twice) == pytest.approx((first, 2 * first), rel=1e-2)


def losses_around_other_calls(config, folder):
    trainer = hp_trainer.Trainer(nested(config))
    samples = trainer.encode([{"instruction": "a", "output": string.ascii_letters}])

    def step():
        loss = trainer.forward_backward(samples).loss
        return loss, trainer.optimizer_step(lr=0.01).grad_norm

    trainer.save(folder)
    first = [step() for _ in range(4)]
    trainer.sample(["Hi"], 1, 3)
    trainer.logprobs(samples)
    trainer.load(folder)
    with counting() as used:
        again = [step() for _ in range(4)]
    return first, again, used.launches["graph"]


@pytest.mark.cards
@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_a_graph_sees_the_weights_after_sampling_and_loading(keys, models, tmp_path):
    config = keys | {"model.name_or_path": models()}
    first, again, replays = run_on("H100", losses_around_other_calls, config, tmp_path / "state")
    assert (again, replays) == (first, 4) and first[-1][0] < first[0][0]
