"""`train`: check, load, loop, export, and say what came of it."""

import json
import os
import shlex
import time
from contextlib import closing

from tqdm import tqdm

from hp_data import Packing, Report
from hp_mesh import Device, Layout, MeshContext, World, choose_device, keep_freed_memory, process_group
from hp_trainer import checkpoints
from hp_trainer.app import App
from hp_trainer.commands.chat import Responder
from hp_trainer.commands.data import print_report
from hp_trainer.config.reading import to_yaml
from hp_trainer.config.schema import Config
from hp_trainer.engine import EagerEngine
from hp_trainer.errors import as_input_errors
from hp_trainer.events import Result
from hp_trainer.feed import Feed
from hp_trainer.job import Job, prepare
from hp_trainer.loop import Loop, process_settings
from hp_trainer.optimizer import AdamW
from hp_trainer.output import note
from hp_trainer.reporting import Reporter
from hp_trainer.run_folder import write_atomically
from hp_trainer.saving import Saver


def run_training(config: Config, app: App | None, *, prompt: str | None = None) -> Result:
    training = config.training
    if training.enable_full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with as_input_errors():
        world = World.current()
        layout = Layout.fit(world.size, dp_shard=config.fsdp_config.dp_shard_size)
        device = choose_device(training.device, world)
        offload = config.fsdp_config.cpu_offload
        with process_group(
            device.torch,
            backend=training.backend,
            timeout_seconds=training.timeout_seconds,
            even_alone=offload,
        ):
            mesh = MeshContext(layout, device.torch)
            job = prepare(config, mesh, device)
            result = _already_done(job, mesh)
            if result is None:
                with process_settings(training):
                    result = _train(job, mesh, device, app)
        if world.rank == 0:
            if prompt and result.status == "finished" and result.model_dir:
                _before_and_after(job, prompt, device)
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


def _train(job: Job, mesh: MeshContext, device: Device, app: App | None) -> Result:
    config, began = job.config, time.monotonic()
    if mesh.rank == 0:
        _announce(job, mesh, device)
    if mesh.device.type == "cpu":
        keep_freed_memory()
    engine = ((app and app.engine) or EagerEngine)(job.stage, mesh, job.parallel, config)
    weights = engine.weights
    job.weights.load(weights.assign, skip=weights.trainable if job.start else ())
    optimizer = AdamW(weights.trainable, job.groups, config.optimizer)
    if job.start:
        checkpoints.load(job.start, weights, optimizer, mesh)
    weights.after_update()
    packing = Packing(
        max_tokens=job.micro_batch_tokens,
        max_samples=config.training.micro_batch_size if config.data.packing else 1,
        alone_above=engine.needs.alone_above,
        equal_counts=engine.needs.equal_counts,
    )
    mesh.on_first_rank(lambda: _begin_folder(job))
    with closing(Reporter(job, active=mesh.rank == 0)) as reporter:
        saver = Saver(job, weights, optimizer, mesh, reporter.notify)
        feed = Feed(job.inputs.dataset, packing, mesh, config.training)
        Loop(job, mesh, engine, optimizer, feed, saver, reporter).run()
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


def _announce(job: Job, mesh: MeshContext, device: Device) -> None:
    config, stage = job.config, job.stage
    total = sum(parameter.numel() for parameter in stage.parameters())
    trained = sum(parameter.numel() for parameter in stage.parameters() if parameter.requires_grad)
    scratch = ", from scratch" if config.model.from_scratch else ""
    print(
        f"model: {job.inputs.source.name}, {total:,} parameters, "
        f"{'all' if trained == total else f'{trained:,}'} trained{scratch}"
    )
    print_report(Report(job.inputs.dataset, job.inputs.tokenizer), config.debug.check_dataset)
    size = (
        f"{job.micro_batch_tokens:,} tokens"
        if job.micro_batch_tokens
        else f"{config.training.micro_batch_size} samples"
    )
    print(
        f"run: {job.schedule.total:,} steps of {config.training.global_batch_size} records on {device.name}, "
        f"{mesh.layout}, "
        f"{job.record.identity['training.precision']}; micro-batches of "
        f"{size if config.data.packing else 'one sample'}; "
        f"activation checkpointing {job.parallel.activation_checkpointing}",
        flush=True,
    )
    notes = [device.note, stage.method.note]
    if config.training.loss_aggregation == "rank_average":
        notes.append(f"under rank_average the result depends on the number of ranks, which is {mesh.dp_size}")
    if config.fsdp_config.cpu_offload and mesh.device.type == "cpu":
        notes.append("fsdp_config.cpu_offload saves no memory on a CPU")
    if stage.family.max_positions and job.inputs.dataset.longest > stage.family.max_positions:
        notes.append(
            f"some samples are longer than the {stage.family.max_positions} positions that the "
            "model was made for"
        )
    if unused := job.weights.unused:
        notes.append(
            f"{len(unused)} tensors of the source, such as {unused[0]}, are not trained; the "
            "export keeps them"
        )
    for text in filter(None, notes):
        note(text)
    if job.start:
        print(f"resuming after step {job.progress.step}, from {job.start.path}", flush=True)
    elif job.folder.metrics.exists():
        print(f"{job.folder.path} has no checkpoint, so the run starts from step 1", flush=True)


def _before_and_after(job: Job, prompt: str, device: Device) -> None:
    print(f"\nA prompt that training never saw:\n  {prompt}")
    before = [] if job.config.model.from_scratch else [("Before", job.inputs.source.folder)]
    for label, folder in (*before, ("After", job.folder.model)):
        if label == "After" or job.inputs.source.tokenizer.chat_template:
            responder = Responder(str(folder), job.config, device, max_new_tokens=64)
            answer = responder.answer(responder.opening(prompt))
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
        print(f"The model is in {result.model_dir}{best}. Try it: {command} chat {folder}")
    else:
        print(f"To export the checkpoint: {command} export {folder} --to DIR")
