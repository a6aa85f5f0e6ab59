"""`train`: check, load, loop, export, and say what came of it."""

import json
import os
import shlex
import time
from contextlib import closing

from tqdm import tqdm

from hp_mesh import Device, MeshContext, keep_freed_memory
from hp_trainer import checkpoints
from hp_trainer.announcement import announce
from hp_trainer.app import App, Example
from hp_trainer.assembly import open_mesh
from hp_trainer.commands.chat import Responder
from hp_trainer.config.reading import to_yaml
from hp_trainer.config.schema import Config
from hp_trainer.engine import EngineFactory, engine_of
from hp_trainer.errors import as_input_errors
from hp_trainer.events import Result
from hp_trainer.feed import Feed
from hp_trainer.job import Job, prepare
from hp_trainer.loop import Loop, process_settings
from hp_trainer.optimizer import AdamW
from hp_trainer.proof.integration import Integration
from hp_trainer.reporting import Reporter
from hp_trainer.run_folder import write_atomically
from hp_trainer.saving import Saver


def run_training(config: Config, app: App | None, *, example: Example | None = None) -> Result:
    training = config.training
    if training.enable_full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with as_input_errors():
        with open_mesh(config) as (mesh, device):
            job = prepare(config, mesh, device, app)
            result = _already_done(job, mesh)
            if result is None:
                with process_settings(training):
                    result = _train(job, mesh, device, engine_of(app))
        if mesh.rank == 0:
            if example and example.prompt and result.status == "finished" and result.model_dir:
                _before_and_after(job, example, device, app)
            _say_where(result, job, app)
    return result


def _owes_export(job: Job, step: int) -> bool:
    exported, wanted = job.folder.exported_step(), job.config.checkpoint.export
    return step >= job.schedule.total and (
        exported is None if wanted == "best" else wanted and exported != step
    )


def _already_done(job: Job, mesh: MeshContext) -> Result | None:
    step = job.progress.step
    if step < job.schedule.stop or mesh.on_first_rank(lambda: _owes_export(job, step)):
        return None
    if step < job.schedule.total:
        return Result("already stopped", step, job.folder.path, None)
    return Result(
        "already finished", step, job.folder.path, job.folder.model if job.config.checkpoint.export else None
    )


def _train(job: Job, mesh: MeshContext, device: Device, make_engine: EngineFactory) -> Result:
    config, laid, began = job.config, job.laid_out, time.monotonic()
    if mesh.rank == 0:
        announce(job, mesh, device)
    if mesh.device.type == "cpu":
        keep_freed_memory()
    engine = make_engine(job.stage, laid.plan, mesh, laid.parallel, config)
    weights = engine.weights
    saved = weights.shapes if job.start else {}
    job.stage.load(
        job.weights,
        weights.assign,
        seed=config.training.seed,
        wanted=lambda n: weights.holds(n) and n not in saved,
    )
    optimizer = AdamW(weights.trainable, job.groups, config.optimizer)
    if job.start:
        checkpoints.load(job.start, weights, optimizer, mesh)
    weights.after_update()
    mesh.on_first_rank(lambda: _begin_folder(job))
    mode, integration = (
        config.model_integration.mode,
        Integration(weights, mesh, job.folder.path / "model_integration.json"),
    )
    if mode != "off":
        integration.check_build(job.stage, optimizer, job.inputs)
    with closing(Reporter(job, active=mesh.rank == 0)) as reporter:
        saver = Saver(job, weights, optimizer, mesh, reporter.notify)
        feed = Feed(job.inputs.dataset, config, engine.needs, laid.micro_batch_tokens, mesh)
        Loop(job, mesh, engine, optimizer, feed, saver, reporter).run(
            integration if mode == "runtime" else None
        )
    step = job.schedule.stop
    if mesh.on_first_rank(lambda: _owes_export(job, step)):
        saver.export(step)
    finished = step >= job.schedule.total
    model = job.folder.model if finished and config.checkpoint.export else None
    result = Result("finished" if finished else "stopped", step, job.folder.path, model)
    reporter.notify(result)
    if mesh.rank == 0 and reporter.history:
        shown = {"training/total_loss": "loss", "eval/loss": "eval loss"}
        changes = [
            f"{shown[k]} {first:.4f} -> {last:.4f}"
            for k, (first, last) in reporter.history.items()
            if k in shown
        ]
        took = tqdm.format_interval(time.monotonic() - began)
        print(f"\ntrained steps {job.progress.step + 1} to {step} in {took}: {', '.join(changes)}")
    return result


def _begin_folder(job: Job) -> None:
    job.folder.begin(to_yaml(job.config), job.start)
    dataset = job.inputs.dataset
    if job.config.data.eval_fraction:
        held_out = ({"record": r, **vars(dataset.corpus.origin(r))} for r in dataset.eval_records.tolist())
        write_atomically(
            job.folder.path / "held_out.jsonl", "".join(json.dumps(entry) + "\n" for entry in held_out)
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
    command, folder = app.name if app else "hp-text-sft", shlex.quote(str(result.output_dir))
    if result.status == "already finished":
        print(f"{result.output_dir} is already finished, at step {result.step}; nothing was changed.")
        print(
            "To train on, raise training.epochs or training.train_iters. To start afresh, give another --out."
        )
    elif result.status != "finished":
        print(
            f"{result.status} at step {result.step} of {job.schedule.total}. To go on, raise or remove "
            "training.stop_at_step."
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
