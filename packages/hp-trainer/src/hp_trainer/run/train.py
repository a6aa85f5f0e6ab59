"""A whole run: check it, load the weights, train, export, and say what came of it."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch

from hp_base import InputError
from hp_mesh import Device, MeshContext, reusing_freed_memory
from hp_trainer.algorithms.sft import SFT
from hp_trainer.app import App
from hp_trainer.config.schema import Config
from hp_trainer.errors import as_input_errors
from hp_trainer.events import Callback, Result
from hp_trainer.memory.estimate import checkpoint_bytes
from hp_trainer.run.callbacks import Callbacks, imported
from hp_trainer.run.console import print_banner, print_losses, print_outcome
from hp_trainer.run.folder.begin import begin_run, check_room, refuse_foreign_files
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.run.folder.lock import Lock
from hp_trainer.run.prepare import RunSpec, prepare
from hp_trainer.run.session import Session
from hp_trainer.runtime.console import unbreakable_output
from hp_trainer.runtime.mesh import open_mesh
from hp_trainer.runtime.process import collecting_garbage_in_step, deterministic_if_asked
from hp_trainer.runtime.signals import Stopper, handling
from hp_trainer.runtime.watchdog import Watchdog
from hp_trainer.trainer.storage import model_files


def run_training(
    config: Config,
    app: App,
    *,
    began: float,
    owns_process: bool,
    given: Mapping[str, Sequence[Any]] | None = None,
    show_model: Callable[[RunSpec, Device], None] | None = None,
) -> Result:
    """Run on every rank. `training.max_minutes` counts from `began`, a time from `time.time`.

    Only a command `owns_process`, and may end it. `show_model` is called on rank 0 once there is an export.
    `given` has the entries of the keys that may hold functions, in place of the config's.
    """
    if config.output_dir is None:
        raise InputError("output_dir is missing.\nSet it in the config.")
    folder = RunFolder(Path(config.output_dir))
    entries = {
        "training.callbacks": config.training.callbacks,
        "eval.metrics": config.eval.metrics,
        **(given or {}),
    }
    with ExitStack() as stack:
        stack.enter_context(unbreakable_output())
        stack.enter_context(as_input_errors())
        stack.enter_context(deterministic_if_asked(config.training))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        functions, lock = (
            stack.enter_context(imported(entries["training.callbacks"], config.training.timeout_seconds)),
            stack.enter_context(closing(Lock(folder.path))),
        )
        with open_mesh(config) as (mesh, device):
            with suppress(OSError):  # `prepare` refuses such a folder with a better message.
                mesh.on_first_rank(lambda: lock.take(create=False))
            run = prepare(config, app, folder, mesh, device, entries)
            result = _already_done(run, mesh) or _train(
                run, app, mesh, device, lock, functions, began, owns_process
            )
            if mesh.rank == 0 and result.status != "finished":
                print_outcome(result, run, app.name)
            # Under torchrun, the first rank to leave with a status ends the others.
            mesh.gather_objects(None)
        if mesh.rank == 0 and result.status == "finished":
            if show_model and result.model_dir:
                show_model(run, device)
            print_outcome(result, run, app.name)
    return result


def _already_done(run: RunSpec, mesh: MeshContext) -> Result | None:
    step, folder, export = run.progress.step, run.folder, run.config.checkpoint.export
    if step < run.schedule.total and run.best.out_of_patience(run.progress):
        if mesh.on_first_rank(lambda: folder.owes_export(step, export)):
            return None
        return Result("already stopped", step, folder.path, folder.model if export else None)
    if step < run.schedule.stop:
        return None
    if step < run.schedule.total:
        return Result("already stopped", step, folder.path, None)
    if mesh.on_first_rank(lambda: folder.owes_export(step, export)):
        return None
    return Result("already finished", step, folder.path, folder.model if export else None)


def _train(
    run: RunSpec,
    app: App,
    mesh: MeshContext,
    device: Device,
    lock: Lock,
    callbacks: Sequence[Callback],
    began: float,
    owns_process: bool,
) -> Result:
    config, since, training = run.config, time.monotonic(), run.config.training
    saved = (
        checkpoint_bytes(run.model.model, run.model.groups) if run.progress.step < run.schedule.stop else 0
    )
    exported = run.weights.nbytes if config.checkpoint.export else 0
    epochs_done = run.progress.records // run.data.dataset.order.epoch_size
    served = model_files(run.weights)
    mesh.on_first_rank(
        lambda: refuse_foreign_files(run.folder, config, served, epochs_done, scored=bool(run.held_out))
    )
    caution = mesh.on_first_rank(lambda: check_room(run.folder, saved, exported, config.checkpoint.keep))
    if mesh.rank == 0:
        print_banner(run, mesh, device, caution)
    with ExitStack() as stack:
        stack.enter_context(collecting_garbage_in_step(training))
        if mesh.traits.is_host:
            stack.enter_context(reusing_freed_memory())
        watchdog = Watchdog(mesh, training.timeout_seconds, owns_process=owns_process)
        session = Session(run, mesh, device, watchdog)
        mesh.on_first_rank(lambda: _begin(run, lock))
        stopper = Stopper(training.max_minutes, began, owns_process=owns_process)
        with handling(stopper.on_signal):
            result = session.train(
                app.algorithm or SFT, Callbacks(callbacks, mesh, watchdog, training.timeout_seconds), stopper
            )
    if mesh.rank == 0:
        print_losses(session.history, run.progress.step + 1, result.step, time.monotonic() - since)
    return result


def _begin(run: RunSpec, lock: Lock) -> None:
    begin_run(run.folder, lock, run.config, run.record, run.start, run.damaged, run.data.dataset)
    if run.rewards:  # `eval` calls the functions as training does.
        run.folder.note(reward_turns=run.rewards.turns, reward_columns=run.rewards.names)
