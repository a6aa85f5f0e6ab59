"""`hp_trainer.train` as a library: data in memory, callbacks, algorithms, and the caller's process."""

import gc
import logging
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import hp_trainer
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_text_sft import APP
from hp_trainer import CheckpointSaved, InputError, StepEnded, StopTraining, TrainingError
from runs import arguments, assert_matches_plain_loop, command, nested, steps_of, train


@pytest.mark.parametrize(
    "kind", [list, datasets.Dataset.from_list, pd.DataFrame], ids=["list", "Dataset", "DataFrame"]
)
def test_records_in_memory_train_and_their_run_resumes_from_the_command_line(kind, config, chats):
    records = kind([{"messages": chat, "source": "a column"} for chat in chats])
    train(config | {"data.source": records, "data.eval_source": records, "training.stop_at_step": 2})
    assert command("train", config["output_dir"] / "config.yaml", "training.stop_at_step=null") == 0
    assert_matches_plain_loop(config, chats)


def test_records_in_memory_mix_with_files(config, chats):
    records = [{"messages": chat} for chat in chats]
    sources = [config["data.source"], records, {"source": pd.DataFrame(records), "name": "frame"}]
    train(config | {"data.source": sources, "training.global_batch_size": 33})
    (line,) = oracle.read_metrics(config["output_dir"])
    losses = {name: value for name, value in line.items() if name.startswith("training/loss/")}
    assert list(losses.values()) == pytest.approx([line["training/total_loss"]] * 3)
    assert "training/loss/frame" in losses


def stop_at_step_2(event):
    if isinstance(event, StepEnded) and event.step == 2:
        raise StopTraining


def stop_at_a_checkpoint(event):
    if isinstance(event, CheckpointSaved):
        raise StopTraining


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {"training.callbacks": stop_at_step_2}),
        (
            1,
            {
                "training.callbacks": [stop_at_a_checkpoint],
                "checkpoint.every_steps": 2,
                "checkpoint.async_save": False,
            },
        ),
    ],
)
def test_stop_training_leaves_that_steps_checkpoint_and_export(ranks, keys, config, chats):
    result = train(config | keys, ranks)
    assert (result.status, result.step, result.model_dir) == ("stopped", 2, config["output_dir"] / "model")
    assert_matches_plain_loop(config, chats[:10])
    assert train(config).status == "finished"
    assert_matches_plain_loop(config, chats)


def fail(event):
    raise ValueError("the first cause")


def fail_and_go_on(config):
    with pytest.raises((ValueError, TrainingError), match="the first cause"):
        train(config | {"training.callbacks": [fail]})
    return train(config).status


def test_a_callbacks_error_reaches_every_rank_and_they_can_train_again(config):
    assert run_ranks(2, fail_and_go_on, config) == ["finished"] * 2


def stall_and_survive(config, on_a_thread):
    def stall(event):
        for _ in range(600 if on_a_thread else 1):
            time.sleep(0.1 if on_a_thread else 60)

    stalling = config | {"training.timeout_seconds": 2, "training.callbacks": [stall]}
    with pytest.raises(TrainingError, match="rank 0 stalled"), ThreadPoolExecutor(1) as thread:
        thread.submit(train, stalling).result() if on_a_thread else train(stalling)
    return train(config).status


@pytest.mark.parametrize("on_a_thread", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stall_raises_and_does_not_end_the_process(on_a_thread, config):
    assert run_ranks(1, stall_and_survive, config, on_a_thread) == ["finished"]


def interrupt_twice(config):
    def press(event):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(config | {"training.callbacks": [press]})
    return "alive"


def test_a_second_ctrl_c_raises_and_does_not_end_the_process(config):
    assert run_ranks(1, interrupt_twice, config) == ["alive"]


def settings_of_the_process():
    return {
        "environment": dict(os.environ),
        "path": list(sys.path),
        "warnings": list(warnings.filters),
        "logging": (logging.root.manager.disable, list(logging.getLogger("torch.utils._pytree").filters)),
        "transformers": (
            transformers.logging.get_verbosity(),
            transformers.logging.is_progress_bar_enabled(),
        ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "torch": (
            torch.are_deterministic_algorithms_enabled(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
        ),
        "python": (gc.isenabled(), sys.stdout, sys.stderr),
    }


def test_the_processs_settings_are_as_they_were(config, chats, tmp_path, monkeypatch):
    def use_hp(out, keys):
        train(config | keys | {"output_dir": out, "data.eval_fraction": 0.1, "monitor.eval_answers": 1})
        trainer = hp_trainer.Trainer(nested(config | keys))
        trainer.forward_backward(trainer.encode([{"messages": chats[0]}]))
        trainer.optimizer_step()
        for call, folder in ((trainer.save, "saved"), (trainer.load, "saved"), (trainer.export, "exported")):
            call(out / folder)

    config |= {"lora.rank": 2, "lora.dropout": 0.1, "training.train_iters": 1}
    use_hp(tmp_path / "imports", {})  # Other libraries change some of these as they are imported.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISABLE_WARNINGS", "1")
    (tmp_path / "own_callback.py").write_text("def ignore(event): pass")
    torch.manual_seed(1234)
    before = settings_of_the_process()
    keys = {
        "training.enable_full_determinism": True,
        "training.gc_steps": 5,
        "training.callbacks": "own_callback:ignore",
    }
    use_hp(tmp_path / "run", keys)
    assert settings_of_the_process() == before


class Sharpness(hp_trainer.AppSection):
    power: float = 1.0


def squared_means(logprobs, power):
    return torch.stack([own.mean() for own in logprobs]).abs().pow(power).mean()


class Annealed(hp_trainer.Algorithm):
    """Its loss is halved in each step, by a factor that only its state remembers."""

    factor = 1.0

    def step(self, trainer, records):
        def loss(logprobs, _):
            return self.factor * squared_means(logprobs, self.config.sharpness.power), {"factor": self.factor}

        output = trainer.forward_backward([sample for record in records for sample in record], loss)
        self.factor /= 2
        return output

    def state_dict(self):
        return {"factor": self.factor}

    def load_state_dict(self, state):
        self.factor = state["factor"]


OWN_APP = replace(APP, name="annealed", algorithm=Annealed, sections={"sharpness": Sharpness})


class SkipsStepTwo(hp_trainer.RunCallback):
    def on_gradient(self, state):
        return replace(state, update=state.update and state.step.number != 2)

    def on_step_end(self, state):
        with pytest.raises(TypeError):
            state.metrics["training/total_loss"] = 0
        return state.logging({"own/twice": 2 * state.metrics["training/total_loss"]})


class WithACallback(hp_trainer.Algorithm):
    def step(self, trainer, records):
        return trainer.forward_backward([sample for record in records for sample in record])

    def callbacks(self, folder):
        return [SkipsStepTwo()]


def test_an_algorithms_callback_adds_metrics_and_skips_an_update(config, chats):
    train(config, 2, replace(APP, algorithm=WithACallback))
    lines, (first, _, last) = oracle.read_metrics(config["output_dir"]), steps_of(chats)
    assert [line["own/twice"] for line in lines] == [2 * line["training/total_loss"] for line in lines]
    assert [line.get("training/skipped") for line in lines] == [None, 1, None]
    expected = oracle.train_plainly(
        oracle.load(config["model.name_or_path"]), [first, last], lr=0.02, eps=0.01
    )
    torch.testing.assert_close(oracle.read_run(config["output_dir"]).weights, expected.weights)


def test_a_run_that_stops_before_an_evaluation_tells_of_no_eval_loss(config, capsys):
    train(config | {"data.eval_source": config["data.source"], "training.stop_at_step": 2})
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("trained steps"))
    assert " loss " in line and "eval" not in line


class Twice(WithACallback):
    def step(self, trainer, records):
        self.records = records
        return super().step(trainer, records)

    def further_updates(self, trainer):
        yield self.step(trainer, self.records)

    def callbacks(self, folder):
        return []

    def evaluate(self, trainer, batches):
        if hasattr(self, "records"):
            raise hp_trainer.ScoringFailed("the judge is down.")
        return super().evaluate(trainer, batches)


def test_the_load_on_experts_is_counted_in_each_update_of_a_step(config, models, tmp_path):
    config |= {
        "model.name_or_path": models("mixtral"),
        "monitor.monitor_on": True,
        "monitor.step_interval": 1,
    }
    config |= {"training.train_iters": 1, "optimizer.lr": 0}
    train(config, app=replace(APP, algorithm=Twice))
    train(config | {"output_dir": tmp_path / "once"})
    (twice,), (once,) = oracle.read_metrics(config["output_dir"]), oracle.read_metrics(tmp_path / "once")
    assert twice["moe/imbalance/1"] == pytest.approx(once["moe/imbalance/1"])


def test_scoring_that_fails_in_an_algorithms_evaluation_saves_the_step(config):
    with pytest.raises(TrainingError, match="Step 3 is saved without its evaluation"):
        train(config | {"data.eval_source": config["data.source"]}, app=replace(APP, algorithm=Twice))
    assert (config["output_dir"] / "checkpoints/step_000003/state.json").is_file()


def test_a_rollback_takes_an_algorithms_state_back(config):
    spike = {"monitor.global_norm_spike_threshold": 1e-9, "monitor.global_norm_spike_count_threshold": 2}
    train(config | spike | {"monitor.on_abnormal": "rollback"}, app=OWN_APP)
    assert [line["training/factor"] for line in oracle.read_metrics(config["output_dir"])] == [1, 0.5, 0.25]


def test_needs_on_a_config_are_refused_since_nothing_would_read_them():
    with pytest.raises(TypeError, match="belongs to the Algorithm"):
        type("Mine", (hp_trainer.Config,), {"needs": property(lambda _: hp_trainer.Needs(reference=True))})


def test_an_algorithm_gets_its_section_resuming_metrics_and_any_layout(config, chats, tmp_path):
    own = config | {"sharpness.power": 1.5, "data.eval_source": config["data.source"]}
    train(own | {"training.stop_at_step": 1}, app=OWN_APP)
    with pytest.raises(InputError, match=r"sharpness.power: was 1.5"):
        train(own | {"sharpness.power": 2}, app=OWN_APP)
    with pytest.raises(InputError, match="the algorithm"):
        train(config)
    with pytest.raises(InputError, match="unknown key sharpness"):
        train(own)
    with pytest.raises(InputError, match="has a loss of its own"):
        train(own | {"training.loss_aggregation": "rank_average"}, app=OWN_APP)
    train(own, 2, OWN_APP)
    factors = iter([1, 0.5, 0.25])

    def plainly(model, documents):
        every = [model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1) for ids, *_ in documents]
        pairs = zip(every, documents, strict=True)
        picked = [lp.gather(1, d.ids[1:, None])[d.weights[1:] > 0] for lp, d in pairs]
        return next(factors) * squared_means(picked, 1.5)

    assert_matches_plain_loop(config, chats, loss=plainly)
    lines = oracle.read_metrics(config["output_dir"])
    assert [line.get("training/factor") for line in lines] == [None, 1, 0.5, 0.25]
    assert "eval/loss" in lines[-1]
    assert command("export", config["output_dir"], "--to", tmp_path / "by another app") == 0


@pytest.mark.slow
def test_nproc_refuses_to_run_the_app_that_an_algorithm_was_copied_from(config):
    script = (
        "import sys, dataclasses, hp_trainer, hp_text_sft\n"
        "sys.exit(hp_trainer.main(dataclasses.replace(hp_text_sft.APP, algorithm=hp_trainer.Algorithm)))"
    )
    words = [sys.executable, "-c", script, "train", "--nproc", "2", *arguments(config)]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 2 and "Set App.module" in done.stderr
