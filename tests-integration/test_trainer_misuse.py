"""A bad call gets a clear error on every rank, loses no file, and leaves the Trainer as it was."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from hp_testkit.ranks import run_ranks
from hp_trainer import Distillation, GroupLoss, InputError, Trainer, TrainingError
from runs import nested, snapshot, train


def started(config, chats):
    trainer = Trainer(nested(config))
    return trainer, trainer.encode([{"messages": chat} for chat in chats[:4]])


def outcome(trainer, samples):
    loss = trainer.forward_backward(samples[2:]).loss
    return loss, trainer.optimizer_step().grad_norm, trainer.logprobs(samples)


def total(logprobs, _):
    return -torch.cat(logprobs).mean()


def test_a_gradient_that_is_wrongly_called_constant_is_dropped(config, chats):
    trainer, samples = started(config, chats)
    with pytest.raises(InputError, match="depends on the log-probabilities"):
        trainer.forward_backward(samples, GroupLoss(lambda lp, _: torch.cat(lp).square().sum(), 1, True))
    with pytest.raises(InputError, match="no gradients"):
        trainer.optimizer_step()


def test_bad_calls_leave_the_gradients_of_earlier_ones(config, chats):
    trainer, samples = started(config, chats)
    first, step = samples[0], trainer.forward_backward
    with pytest.raises(InputError, match="no gradients"):
        trainer.optimizer_step()
    step(samples[:2])
    bad_calls = {
        r"shape \(4,\), and no scalar": lambda: step(
            samples, lambda lp, _: torch.stack([t.sum() for t in lp])
        ),
        "a float, and no scalar": lambda: step(samples, lambda lp, _: lp[0].sum().item()),
        "does not depend on the log-prob": lambda: step(samples, lambda lp, _: lp[0].sum().detach()),
        "no dict of numbers": lambda: step(samples, lambda lp, _: (lp[0].sum(), {"all": lp[0]})),
        "is no sum": lambda: step(samples, GroupLoss(total, 2)),
        "4 samples do not divide into groups of 3": lambda: step(samples, GroupLoss(total, 3)),
        "needs a teacher": lambda: step(samples, Distillation()),
        "loss is a str": lambda: step(samples, "dpo"),
        r"samples\[1\] has no target": lambda: step([first, replace(first, weights=0 * first.weights)]),
        r"samples\[0\] has impossible weights": lambda: step([replace(first, weights=-first.weights)]),
        "has the token id 1": lambda: step([replace(first, input_ids=first.input_ids + 1000)]),
        "the limit is 512": lambda: step(
            [replace(first, input_ids=np.ones(600, int), weights=np.arange(600.0))]
        ),
        "is a dict, and no sample": lambda: step([{"messages": chats[0]}]),
        "samples is a Sample": lambda: step(first),
        "samples is empty": lambda: trainer.logprobs([]),
        "temperature=0": lambda: trainer.logprobs(samples, temperature=0),
        "lr=-1": lambda: trainer.optimizer_step(lr=-1),
        "lr=nan": lambda: trainer.optimizer_step(lr=float("nan")),
        "records.*1": lambda: trainer.encode([{"messages": chats[0]}, {"messages": chats[0][:1]}]),
        "is no checkpoint": lambda: trainer.load(config["model.name_or_path"]),
    }
    for said, call in bad_calls.items():
        with pytest.raises(InputError, match=said):
            call()
    with pytest.raises(ZeroDivisionError):
        step(samples, lambda *_: 1 / 0)
    undisturbed, _ = started(config, chats)
    undisturbed.forward_backward(samples[:2])
    torch.testing.assert_close(outcome(trainer, samples), outcome(undisturbed, samples), rtol=0, atol=0)


def test_gradients_that_are_not_finite_never_reach_the_weights(config, chats):
    trainer, samples = started(config, chats)
    trainer.forward_backward(samples, lambda lp, s: total(lp, s) / 0)
    with pytest.raises(TrainingError, match="no weight changed"):
        trainer.optimizer_step()
    torch.testing.assert_close(outcome(trainer, samples), outcome(*started(config, chats)), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_autograd_mode_changes_nothing(mode, config, chats):
    with mode():
        found = outcome(*started(config, chats))
    torch.testing.assert_close(found, outcome(*started(config, chats)), rtol=0, atol=0)


def disagree(config, chats, folder):
    (trainer, samples), rank = started(config, chats), dist.get_rank()
    step = trainer.forward_backward
    step(samples[:2])
    (folder / "file").touch()
    calls = {
        "passed different samples": lambda: step(samples[rank::2]),
        "passed different temperatures": lambda: trainer.logprobs(samples, temperature=1 + rank),
        "passed different learning rates": lambda: trainer.optimizer_step(lr=0.1 * rank),
        "passed different paths": lambda: trainer.save(folder / str(rank)),
        "called export, and rank 1 called logprobs": lambda: (
            trainer.logprobs(samples) if rank else trainer.export(folder / "out")
        ),
        "samples is empty": lambda: step(samples * rank),
        "division by zero": lambda: step(samples, lambda lp, s: total(lp, s) * (1 / rank)),
        "another gradient on rank 1": lambda: step(samples, lambda lp, s: total(lp, s) * (1 + rank)),
        "is a file": lambda: trainer.save(folder / "file"),
        "file/model cannot be written": lambda: trainer.export(folder / "file" / "model"),
        "file/saved cannot be written": lambda: trainer.save(folder / "file" / "saved"),
    }
    for said, call in calls.items():
        with pytest.raises((InputError, TrainingError, ZeroDivisionError), match=said):
            call()
    return outcome(trainer, samples)


def test_ranks_that_disagree_all_get_an_error_and_go_on(config, chats, tmp_path):
    trainer, samples = started(config, chats)
    trainer.forward_backward(samples[:2])
    expected = [outcome(trainer, samples)] * 2
    torch.testing.assert_close(
        run_ranks(2, disagree, config, chats, tmp_path), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("call", ["save", "export"])
def test_only_its_own_files_are_replaced(call, config, chats, tmp_path):
    write, folder = getattr(started(config, chats)[0], call), tmp_path / "out"
    write(folder)
    write(folder)
    (folder / "notes.txt").write_text("mine")
    write(folder)
    assert (folder / "notes.txt").read_text() == "mine"
    for name in ("config.json", "state.json"):
        (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="hp did not write"):
        write(tmp_path)
    assert snapshot(tmp_path) == before


def test_an_export_spares_an_edited_file_and_the_model_that_is_read(config, chats, tmp_path):
    started(config, chats)[0].export(folder := tmp_path / "out")
    with pytest.raises(InputError, match="this Trainer reads from"):
        started(config | {"model.name_or_path": folder}, chats)[0].export(folder)
    (folder / "generation_config.json").write_text("{}")
    with pytest.raises(InputError, match="generation_config.json"):
        started(config, chats)[0].export(folder)


def test_a_checkpoint_of_another_model_is_refused_and_changes_nothing(config, models, chats, tmp_path):
    config |= {"lora.rank": 2}
    started(config, chats)[0].save(saved := tmp_path / "saved")
    others = {
        "lora.alpha: was 4": {"lora.alpha": 8},
        "trained in only one": {"lora.targets": "q_proj"},
        "the model's weights": {"model.name_or_path": models(initializer_range=0.1)},
        "it has no optimizer.momentum_buffer": {"optimizer.name": "muon"},
    }
    for said, keys in others.items():
        trainer, samples = started(config | keys, chats)
        with pytest.raises(InputError, match=said):
            trainer.load(saved)
    torch.testing.assert_close(
        outcome(trainer, samples), outcome(*started(config | keys, chats)), rtol=0, atol=0
    )
    with pytest.raises(InputError, match="from Trainer.save"):
        train(config | {"checkpoint.resume": saved})
    shutil.copyfile(saved / "state.json", saved / "__0_0.distcp")
    with pytest.raises(InputError, match="damaged"):
        trainer.load(saved)


def test_running_out_of_memory_in_any_call_drops_the_gradients(config, chats):
    trainer, samples = started(config, chats)
    trainer.forward_backward(samples)
    with pytest.raises(TrainingError, match="out of memory"):
        trainer.forward_backward(samples, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(InputError, match="no gradients"):
        trainer.optimizer_step()
