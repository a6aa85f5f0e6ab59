"""A whole run: check it, load the weights, train, export, and say what came of it."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import torch
from tqdm import tqdm

from hp_base import InputError, say, unbreakable_output
from hp_mesh import MeshContext, reusing_freed_memory
from hp_trainer.app import App
from hp_trainer.config.objects import entries_of
from hp_trainer.config.schema import Config
from hp_trainer.errors import explaining_out_of_memory
from hp_trainer.events import Callback, Result
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.lock import Lock
from hp_trainer.run.begin import begin_run, check_room, refuse_foreign_files
from hp_trainer.run.callbacks.user import loaded_callbacks
from hp_trainer.run.console import print_banner, print_outcome
from hp_trainer.run.prepare import Functions, RunSpec, prepare
from hp_trainer.run.result import with_findings
from hp_trainer.run.session import Session
from hp_trainer.runtime.mesh import open_mesh
from hp_trainer.runtime.process import collecting_garbage_in_step, exact_arithmetic
from hp_trainer.runtime.signals import handling
from hp_trainer.runtime.supervisor import Supervisor


def run_training(
    config: Config,
    app: App,
    *,
    began: float,
    owns_process: bool,
    given: Functions | None = None,
    show_model: Callable[[RunSpec], None] | None = None,
) -> Result:
    """Run on every rank. `training.max_minutes` counts from `began`, a time from `time.time`.

    Only a command `owns_process`, and may end it. `show_model` is called on rank 0 once there is an export.
    `given` has the entries of the keys that may hold functions, in place of the config's.
    """
    if config.output_dir is None:
        raise InputError("output_dir is missing.\nSet it in the config.")
    folder, training, values = RunFolder(Path(config.output_dir)), config.training, config.flat()
    functions = entries_of(values, ("training.callbacks", "eval.metrics", *config.function_keys))
    functions |= given or {}
    with ExitStack() as stack:
        stack.enter_context(unbreakable_output())
        stack.enter_context(explaining_out_of_memory())
        stack.enter_context(exact_arithmetic(config.training))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        users = stack.enter_context(
            loaded_callbacks(functions["training.callbacks"], training.timeout_seconds)
        )
        lock = stack.enter_context(closing(Lock(folder.path)))
        with open_mesh(config) as (mesh, device):
            with suppress(OSError):  # `prepare` refuses such a folder with a better message.
                mesh.on_first_rank(lambda: lock.take(create=False))
            supervisor = Supervisor(mesh, training, began, owns_process=owns_process)
            with supervisor.watchdog.watching_machines():
                run = prepare(config, app, folder, supervisor, device, functions)
                done = _already_done(run, mesh)
                result, total = (
                    (with_findings(done, mesh), run.schedule.total) if done else _train(run, lock, users)
                )
            if mesh.rank == 0 and result.status != "finished":
                print_outcome(result, run, app.name, total)
            # Under torchrun, the first rank to leave with a status ends the others.
            mesh.gather_objects(None)
        if mesh.rank == 0 and result.status == "finished":
            if show_model and result.model_dir:
                show_model(run)
            print_outcome(result, run, app.name, total)
    return result


def _already_done(run: RunSpec, mesh: MeshContext) -> Result | None:
    step, folder, export = run.progress.step, run.folder, run.config.checkpoint.export
    finished = run.best.is_finished(run.progress, run.schedule.total)
    if not (finished or run.best.out_of_patience(run.progress)):
        return None if step < run.schedule.stop else Result("already stopped", step, folder.path, None)
    # A kill may have come after the last save, and before the scores and the report.
    if mesh.on_first_rank(lambda: folder.owes_export(step, export) or folder.noted("under_way")):
        return None
    return Result(
        "already finished" if finished else "already stopped",
        step,
        folder.path,
        folder.model if export else None,
    )


def _train(run: RunSpec, lock: Lock, users: Sequence[Callback]) -> tuple[Result, int]:
    """Also return the steps of the whole run, which a stream knows best at the end."""
    mesh, since = run.setup.mesh, time.monotonic()
    folder = RunFolder(run.folder.path.absolute())  # The user's code may change the working directory.
    mesh.on_first_rank(lambda: refuse_foreign_files(run))
    caution = mesh.on_first_rank(lambda: check_room(run))
    if mesh.rank == 0:
        print_banner(run, caution)
    with ExitStack() as stack:
        stack.enter_context(collecting_garbage_in_step(run.config.training))
        if mesh.traits.is_host:
            stack.enter_context(reusing_freed_memory())
        session = Session(run, users)
        mesh.on_first_rank(lambda: begin_run(run, lock))
        run.supervisor.stopper.restart_clock()
        with handling(run.supervisor.stopper.on_signal):
            result = session.train()
        with suppress(OSError):  # On a full disk, the next start repeats the run's end.
            mesh.on_first_rank(lambda: folder.note(under_way=False))
    if mesh.rank == 0 and (phrases := run.algorithm.headline(session.history)):
        took = tqdm.format_interval(time.monotonic() - since)
        say(f"\ntrained steps {run.progress.step + 1} to {result.step} in {took}: {', '.join(phrases)}")
    return result, session.total
