"""`train`: check, load, loop, export, and say what came of it."""

import math
import os
import shlex
import time
from contextlib import closing, suppress
from pathlib import Path

from tqdm import tqdm

from hp_mesh import Device, MeshContext, keep_freed_memory
from hp_trainer.announcement import announce
from hp_trainer.app import App, Example
from hp_trainer.assembly import open_mesh
from hp_trainer.config.schema import Config
from hp_trainer.engine import engine_of
from hp_trainer.errors import as_input_errors
from hp_trainer.events import Result
from hp_trainer.job import Job, prepare
from hp_trainer.loop import process_settings
from hp_trainer.output import note, unbreakable_output
from hp_trainer.responder import Responder
from hp_trainer.session import Session, owes_export
from hp_trainer.storage import Lock, check_room
from hp_trainer.tracing import Tracing

_FEW_STEPS = 20


def run_training(config: Config, app: App | None, *, began: float, example: Example | None = None) -> Result:
    """`training.max_minutes` counts from `began`, by `time.time`."""
    if config.training.enable_full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    with unbreakable_output(), as_input_errors(), closing(Lock(Path(config.output_dir or ""))) as lock:
        with open_mesh(config) as (mesh, device):
            with suppress(OSError):  # refused with better words
                mesh.on_first_rank(lambda: lock.take(create=False))
            job = prepare(config, mesh, device, app)
            result = _already_done(job, mesh) or _train(job, mesh, device, app, lock, began)
            if mesh.rank == 0 and result.status != "finished":
                _say_where(result, job, app)
            # Under torchrun, the first rank to leave with a status ends the others.
            mesh.gather_objects(None)
        if mesh.rank == 0 and result.status == "finished":
            if example and example.prompt and result.model_dir:
                _before_and_after(job, example, device, app)
            _say_where(result, job, app)
    return result


def _already_done(job: Job, mesh: MeshContext) -> Result | None:
    step = job.progress.step
    if step < job.schedule.stop or mesh.on_first_rank(lambda: owes_export(job, step)):
        return None
    if step < job.schedule.total:
        return Result("already stopped", step, job.folder.path, None)
    return Result(
        "already finished", step, job.folder.path, job.folder.model if job.config.checkpoint.export else None
    )


def _train(job: Job, mesh: MeshContext, device: Device, app: App | None, lock: Lock, began: float) -> Result:
    config, since = job.config, time.monotonic()
    saved = _checkpoint_bytes(job) * (job.progress.step < job.schedule.stop)
    export = job.weights.nbytes * bool(config.checkpoint.export)
    caution = mesh.on_first_rank(lambda: check_room(job.folder, saved, export, config.checkpoint.keep))
    if mesh.rank == 0:
        announce(job, mesh, device)
        if caution:
            note(caution)
    if mesh.device.type == "cpu":
        keep_freed_memory()
    with process_settings(config.training), closing(Tracing(job, mesh)) as tracing:
        result, history = Session(job, mesh, device, engine_of(app), tracing).run(lock, began)
    if history:
        shown = {"training/total_loss": "loss", "eval/loss": "eval loss"}
        changes = [
            f"{shown[k]} {first:.4f} -> {last:.4f}" for k, (first, last) in history.items() if k in shown
        ]
        took = tqdm.format_interval(time.monotonic() - since)
        if changes and mesh.rank == 0:
            print(f"\ntrained steps {job.progress.step + 1} to {result.step} in {took}: {', '.join(changes)}")
    return result


def _checkpoint_bytes(job: Job) -> int:
    """In fp32, each trained weight with AdamW's two moments or Muon's one."""
    named = dict(job.stage.model.named_parameters())
    return sum(
        named[name].numel() * (8 if g.name == "muon" else 12) for g in job.laid_out.groups for name in g.names
    )


def _before_and_after(job: Job, example: Example, device: Device, app: App | None) -> None:
    images = [str(example.folder / example.image)] if example.image else []
    print("\nA prompt that training never saw:", *images, example.prompt, sep="\n  ")
    before = [] if job.config.model.from_scratch else [("Before", job.inputs.source.folder)]
    for label, folder in (*before, ("After", job.folder.model)):
        if label == "After" or job.inputs.source.tokenizer.chat_template:
            responder = Responder(str(folder), job.config, device, app, max_new_tokens=64)
            answer = responder.answer(responder.opening(str(example.prompt), images))
            print(f"{label}:\n  " + answer.strip().replace("\n", "\n  "))
    print()


def _say_where(result: Result, job: Job, app: App | None) -> None:
    # Under `uv run`, the bare command is not on the user's PATH.
    command = "uv run " * ("UV_RUN_RECURSION_DEPTH" in os.environ) + (app.name if app else "hp-text-sft")
    folder, training = shlex.quote(str(result.output_dir)), job.config.training
    by_default = not (training.epochs or training.train_iters or training.train_samples)
    if result.status == "already finished":
        print(f"{result.output_dir} is already finished, at step {result.step}; nothing was changed.")
        print(
            "To train on, raise training.epochs or training.train_iters. To start afresh, give another --out."
        )
    elif result.status in ("interrupted", "out of time"):
        print(
            f"{result.status} after step {result.step} of {job.schedule.total}, which is saved. The same "
            "command goes on.",
            flush=True,
        )
    elif result.status != "finished":
        print(
            f"{result.status} at step {result.step} of {job.schedule.total}. To go on, raise or remove "
            "training.stop_at_step."
        )
    elif by_default and result.step < _FEW_STEPS:
        print(
            f"One epoch is only {result.step} step(s), which may hardly change the answers. To train on, add "
            f"training.epochs={math.ceil(_FEW_STEPS / result.step)} to the same command."
        )
    if result.model_dir:
        best = (
            f" (step {job.folder.exported_step()}, the lowest eval loss)"
            if job.config.checkpoint.export == "best"
            else ""
        )
        if job.stage.adapter:
            print(f"The adapter alone is in {result.output_dir / 'adapter'}.")
        print(f"The model is in {result.model_dir}{best}. Try it: {command} chat {folder}")
    else:
        print(f"To export the checkpoint: {command} export {folder} --to DIR")
