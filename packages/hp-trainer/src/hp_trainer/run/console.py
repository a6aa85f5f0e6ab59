"""What a run prints about itself, before its first step and after its last."""

import math
import os
import shlex

from hp_base import counted, labelled, note, say
from hp_data import Report
from hp_eval import score_table
from hp_mesh import MeshContext
from hp_monitor import read_metrics
from hp_trainer.checkpoint.state import Checkpoint, read_versioned
from hp_trainer.config.reading import as_argument
from hp_trainer.config.schema import Config
from hp_trainer.data.report import print_choices, print_report
from hp_trainer.events import Result
from hp_trainer.run.forecast import forecast
from hp_trainer.run.prepare import RunSpec
from hp_trainer.trainer.model.builder import precision_on
from hp_trainer.trainer.model.idle_keys import idle_keys


def print_banner(run: RunSpec, disk_caution: str | None) -> None:
    """Print the model, the data, the layout, any cautions, and where the run starts."""
    config, spec, model = run.config, run.setup.spec, run.setup.spec.model
    mesh, device, start = run.setup.mesh, run.device, run.setup.start
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    share = ("all" if trained == total else f"{trained:,}") + " trained"
    share += ", from scratch" if config.model.from_scratch else ""
    say(f"model: {run.record.model}, {total:,} parameters, {share}")
    if model.adapter:
        continued = run.setup.loader.source.continued
        say(f"LoRA: {model.adapter}" + (f"; it goes on from {continued.name}" if continued else ""))
    if formats := model.frozen.formats.values():
        count, held = sum(math.prod(one.shape) for one in formats), sum(one.nbytes for one in formats)
        say(f"quantized: {count:,} parameters, at {8 * held / count:.2f} bits each")
    for other in spec.frozen:
        count = sum(parameter.numel() for parameter in other.model.parameters())
        quantized = ", quantized" if other.model.frozen.formats else ""
        say(f"{other.key}: {other.preprocessor.source.asked_for[0]}, {count:,} parameters{quantized}")
    print_report(
        Report(run.data.dataset, run.data.preprocessor.tokenizer), config, config.debug.check_dataset
    )
    print_choices(run.choices.lines, run.data.labels)
    if spec.plan.styles or spec.plan.stages:
        say(labelled("plan", str(spec.plan)))
    about = "about " if config.data.streaming and not config.training.train_iters else ""
    size = (
        f"{spec.micro_batch_tokens:,} tokens"
        if spec.micro_batch_tokens
        else f"{config.training.micro_batch_size} samples"
    )
    precision, here = run.record.identity["training.precision"], precision_on(device, config)
    say(
        f"run: {about}{counted(run.schedule.total, 'step')} of "
        f"{counted(config.training.global_batch_size, 'record')} on {device.name}, "
        f"{mesh.layout}, {precision}; "
        f"micro-batches of {size if config.data.packing else 'one sample'}; "
        f"activation checkpointing {spec.parallel.activation_checkpointing}"
        + (f"; MLPs in slices of {chunk:,} tokens" if (chunk := spec.parallel.mlp_chunk_tokens) else "")
    )
    if run.choices.keys:
        say(f"forecast: {forecast(run)}")
    notes = [
        *run.setup.notes,
        precision != here and f"the run goes on in {precision}; a new one on this device would be in {here}",
        "each rank holds all weights, since they fit and most are frozen"
        if spec.parallel.replicate
        else None,
        *run.cautions,
        *_cautions(run, mesh),
        *idle_keys(config, mesh),
        disk_caution,
    ]
    for text in filter(None, notes):
        note(text)
    for step, fault in run.damaged.items():
        note(
            f"{run.folder.checkpoint(step)} is damaged ({fault}); it is set aside, and an earlier one is used"
        )
    if start:
        say(f"resuming after step {run.progress.step}, from {start.path}")
        if run.progress.planned_steps != run.schedule.total:
            say(_new_length(run))
    elif run.folder.metrics.exists():
        say(f"{run.folder.path} has no checkpoint, so the run starts from step 1")


def _metrics_of(run: RunSpec) -> dict[int, dict[str, float]]:
    return read_metrics(run.folder.metrics) if run.folder.metrics.is_file() else {}


def print_outcome(result: Result, run: RunSpec, command: str, total: int) -> None:
    """Print how the run of `total` steps ended, where its model is, and last the verdict."""
    # Under `uv run`, the bare command is not on the user's PATH.
    if "UV_RUN_RECURSION_DEPTH" in os.environ:
        command = f"uv run {command}"
    folder, training = shlex.quote(str(result.output_dir)), run.config.training
    if result.status == "already finished":
        say(f"{result.output_dir} is already finished, at step {result.step}; nothing was changed.")
        say(
            "To train on, raise training.epochs or training.train_iters. To start afresh, give another --out."
        )
    elif result.status in ("interrupted", "out of time") and not result.step:
        kept = ", with the reference's values so far" if run.data.profile.is_known_ahead else ""
        say(f"{result.status} before step 1. The same command goes on{kept}.")
        return
    elif result.status in ("interrupted", "out of time"):
        say(f"{result.status} after step {result.step} of {total}, which is saved. The same command goes on.")
    elif "stopped" in result.status and _ran_out_of_patience(result, run):
        say(
            f"{result.status} early, at step {result.step} of {total}: {run.best.metric} has "
            f"not improved for {counted(run.best.patience or 0, 'evaluation')}. To go on, raise "
            "training.early_stopping_patience."
        )
    elif result.status == "stopped" and result.step != training.stop_at_step:
        say(f"a callback stopped the run at step {result.step} of {total}. Run the same again to resume.")
    elif result.status != "finished":
        say(
            f"{result.status} at step {result.step} of {total}. To go on, raise or remove "
            "training.stop_at_step."
        )
    elif result.step < total:
        say(
            f"It ended at step {result.step} of {total}, since {run.best.metric} no longer "
            "improves. training.stop_early=false goes on."
        )
    run.algorithm.conclude(_metrics_of(run), run.best_step)
    if (run.held_out or result.scores) and run.folder.scores.is_file():
        scores = read_versioned(run.folder.scores)
        answers = counted(scores["records"], "held-out answer" if scores.get("held_out", True) else "answer")
        seen = ", to prompts that it was trained on" if scores.get("held_out") is False else ""
        say(score_table(scores["scores"], f"Scores on {answers} at step {scores['step']}{seen}"))
        if not seen and scores["step"] == run.best_step:
            say("These records also chose the step, so new ones may score a little lower.")
    if result.model_dir:
        best = _judge_best(run) if run.config.checkpoint.export == "best" else ""
        if run.setup.spec.model.adapter and not run.setup.loader.merges_adapter:
            say(f"The adapter alone is in {result.output_dir / 'adapter'}.")
            if run.record.untrained_tokens or run.config.lora.also_train:
                say("It trains token rows or whole modules, so vLLM and llama.cpp need the merged model.")
            elif any(
                map(run.record.tokenizer_edits.get, ("system_prompt", "template_kwargs", "chat_template"))
            ):
                say("A server that uses its base's chat template would not prompt it as training did.")
        use = f"Serve it: {command} serve" if run.data.labels else f"Try it: {command} chat"
        use = f"Score with it: model:{folder}" if run.config.head == "score" else f"{use} {folder}"
        say(f"The model is in {result.model_dir}{best}. {use}")
        if len(run.data.dataset.eval_records):
            do = "see its worst answers" if result.scores else "score its answers"
            do = "score its ranking of pairs" if run.config.head == "score" else do
            say(f"To {do}: {command} eval {folder}{_playing(run.config)}")
    else:
        say(f"To export the checkpoint: {command} export {folder} --to DIR")
    # The next step of a run that only pauses is to go on.
    if result.verdict and (result.model_dir or result.step >= total):
        say(f"\n{result.verdict}")


def _playing(config: Config) -> str:
    """Return the arguments with which `eval` plays a run's episodes, if the run names its code."""
    values = config.flat()
    named = [as_argument(key, values[key]) for key in config.function_keys if values[key]]
    can_play = any(map(values.get, config.player_keys)) and not any("<" in one for one in named)
    return "".join(f" {one}" for one in named) if can_play else ""


def _ran_out_of_patience(result: Result, run: RunSpec) -> bool:
    checkpoint = run.folder.checkpoint(result.step)
    return bool(run.best.patience) and run.best.out_of_patience(Checkpoint.read(checkpoint).progress)


def _judge_best(run: RunSpec) -> str:
    """Return what to say of the exported step, after a line of its own if it is no better than step 0."""
    step, key, sign = run.folder.exported_step(), run.best.metric, run.best.sign
    metrics = _metrics_of(run)
    values = {
        number: logged[key] for number, logged in metrics.items() if math.isfinite(logged.get(key, math.nan))
    }
    name = key.replace("/", " ", 1)
    if step in values and 0 in values and sign * values[0] >= sign * values[step]:
        say(
            f"Training did not help the {name}: it was {values[0]:.4f} at step 0, and is "
            f"{values[step]:.4f} in the export."
        )
    elif step in values and sign * values[step] >= max(sign * value for value in values.values()):
        return f" (step {step}, the {'highest' if sign > 0 else 'lowest'} {name})"
    return f" (step {step})"


def _new_length(run: RunSpec) -> str:
    config, done, before = run.config, run.progress.step, run.progress.planned_steps
    said = f"the run now has {run.schedule.total:,} steps, and had {before:,}"
    was, now = (config.optimizer.lr * run.schedule.lr_factor(done + 1, total) for total in (before, None))
    if was == now:
        return f"{said}; the learning rate goes on from {now:.2e}"
    return (
        f"{said}, so its schedule is laid over the new length: step {done + 1} has the learning rate "
        f"{now:.2e} "
        f"in place of {was:.2e}. training.lr_scheduler_iters, set from the start, fixes a schedule's length"
    )


def _cautions(run: RunSpec, mesh: MeshContext) -> list[str]:
    notes, positions = [], run.setup.spec.model.family.max_positions
    if run.config.training.loss_aggregation == "rank_average":
        notes.append(
            "under rank_average the result depends on the number of data-parallel ranks, which is "
            f"{mesh.dp.size}"
        )
    if run.config.data.share_prefixes and run.setup.spec.model.unshared:
        notes.append(f"common prefixes are computed for each sample, since {run.setup.spec.model.unshared}")
    if positions and run.data.dataset.longest > positions:
        notes.append(f"some samples are longer than the {positions} positions that the model was made for")
    scheduler, total = run.config.lr_scheduler, run.schedule.total
    by_ratio = scheduler.warmup_ratio * (run.config.training.lr_scheduler_iters or total)
    if (warmup := scheduler.warmup_steps or math.ceil(by_ratio)) > total:
        notes.append(
            f"the warm-up takes {warmup:,} steps and the run has {total:,}, so the rate reaches only "
            f"{total / warmup:.0%} of optimizer.lr; lower lr_scheduler."
            + ("warmup_steps" if scheduler.warmup_steps else "warmup_ratio")
        )
    if run.setup.loader.merges_adapter:
        alone = "; the new adapter fits only those, and is not exported alone" if run.config.lora.rank else ""
        notes.append(f"the run starts from the model's weights with the adapter beside them merged in{alone}")
    window = run.config.profiler
    if window.enable and not (
        window.stop_step > run.progress.step and window.start_step <= run.schedule.stop
    ):
        notes.append(
            f"nothing is profiled, since steps {run.progress.step + 1} to {run.schedule.stop} lie outside "
            "profiler.start_step and profiler.stop_step"
        )
    if unused := run.setup.loader.unused:
        notes.append(
            f"{len(unused)} tensors of the source, such as {unused[0]}, are not trained; the "
            "export keeps them"
        )
    return notes
