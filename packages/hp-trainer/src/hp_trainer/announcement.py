"""What a run says about itself before its first step."""

import re

from hp_data import Report
from hp_mesh import Device, MeshContext
from hp_trainer.commands.data import print_report
from hp_trainer.config.schema import Config
from hp_trainer.job import Job
from hp_trainer.output import labelled, note


def announce(job: Job, mesh: MeshContext, device: Device) -> None:
    config, stage, laid = job.config, job.stage, job.laid_out
    total = sum(parameter.numel() for parameter in stage.parameters())
    trained = sum(parameter.numel() for parameter in stage.parameters() if parameter.requires_grad)
    share = ("all" if trained == total else f"{trained:,}") + " trained"
    share += ", from scratch" if config.model.from_scratch else ""
    print(f"model: {job.inputs.source.name}, {total:,} parameters, {share}")
    if stage.adapter:
        print(f"LoRA: {stage.adapter}")
    print_report(Report(job.inputs.dataset, job.inputs.tokenizer), config, config.debug.check_dataset)
    if laid.plan.styles or laid.plan.stages:
        print(labelled("plan", str(laid.plan)))
    size = (
        f"{laid.micro_batch_tokens:,} tokens"
        if laid.micro_batch_tokens
        else f"{config.training.micro_batch_size} samples"
    )
    print(
        f"run: {job.schedule.total:,} steps of {config.training.global_batch_size} records on {device.name}, "
        f"{mesh.layout}, {job.record.identity['training.precision']}; "
        f"micro-batches of {size if config.data.packing else 'one sample'}; "
        f"activation checkpointing {laid.parallel.activation_checkpointing}",
        flush=True,
    )
    for text in filter(
        None, [device.note, stage.method.note, job.note, *_cautions(job, mesh), *_idle_keys(config, mesh)]
    ):
        note(text)
    for step, fault in job.damaged.items():
        note(
            f"{job.folder.checkpoint(step)} is damaged ({fault}); it is set aside, and an earlier one is used"
        )
    if job.start:
        print(f"resuming after step {job.progress.step}, from {job.start.path}", flush=True)
        if job.progress.planned_steps != job.schedule.total:
            print(_new_length(job), flush=True)
    elif job.folder.metrics.exists():
        print(f"{job.folder.path} has no checkpoint, so the run starts from step 1", flush=True)


def _new_length(job: Job) -> str:
    config, done, before = job.config, job.progress.step, job.progress.planned_steps
    said = f"the run now has {job.schedule.total:,} steps, and had {before:,}"
    was, now = (config.optimizer.lr * job.schedule.lr_factor(done + 1, total) for total in (before, None))
    if was == now:
        return f"{said}; the learning rate goes on from {now:.2e}"
    return (
        f"{said}, so its schedule is laid over the new length: step {done + 1} has the learning rate "
        f"{now:.2e} "
        f"in place of {was:.2e}. training.lr_scheduler_iters, set from the start, fixes a schedule's length"
    )


def _cautions(job: Job, mesh: MeshContext) -> list[str]:
    notes, positions = [], job.stage.family.max_positions
    if job.config.training.loss_aggregation == "rank_average":
        notes.append(
            "under rank_average the result depends on the number of data-parallel ranks, which is "
            f"{mesh.dp.size}"
        )
    if job.config.data.share_prefixes and job.stage.unshared:
        notes.append(f"common prefixes are computed for each sample, since {job.stage.unshared}")
    if positions and job.inputs.dataset.longest > positions:
        notes.append(f"some samples are longer than the {positions} positions that the model was made for")
    window = job.config.profiler
    if window.enable and not (
        window.stop_step > job.progress.step and window.start_step <= job.schedule.stop
    ):
        notes.append(
            f"nothing is profiled, since steps {job.progress.step + 1} to {job.schedule.stop} lie outside "
            "profiler.start_step and profiler.stop_step"
        )
    if unused := job.weights.unused:
        notes.append(
            f"{len(unused)} tensors of the source, such as {unused[0]}, are not trained; the "
            "export keeps them"
        )
    return notes


def _idle_keys(config: Config, mesh: MeshContext) -> list[str]:
    """They are no error, since one config should serve every layout."""
    layout, kind = mesh.layout, mesh.device.type
    unsharded = max(layout.dp_shard, layout.edp_shard) == 1 and not config.fsdp_config.cpu_offload
    idle = {
        "model.freeze=[] frees nothing under LoRA; lora.also_train trains whole modules": config.lora.rank
        and config.model.freeze == [],
        "fsdp_config.cpu_offload saves no memory on a CPU": config.fsdp_config.cpu_offload
        and mesh.device.type == "cpu",
        "data.share_prefixes does nothing with one sample a micro-batch": config.data.share_prefixes is True
        and (not config.data.packing or config.training.micro_batch_size == 1),
        "debug.check_fsdp_runtime has nothing to check without FSDP": config.debug.check_fsdp_runtime
        and unsharded,
    }
    # Each entry: when it holds, and the keys that then do nothing.
    without = {
        "monitor_on=false": (
            not config.monitor.monitor_on,
            r"monitor\.(dump_path|step_interval|target|invert|.*_format)",
        ),
        "profiler.enable=false": (not config.profiler.enable, r"profiler\..*"),
        "memory.enable=false": (not config.memory.enable, r"memory\..*"),
        "wandb.enabled=false": (not config.wandb.enabled, r"wandb\..*"),
        "lora.rank=0, so all weights train": (not config.lora.rank, r"lora\..*"),
        "model.mtp_depth=0": (not config.model.mtp_depth, r"loss\.mtp_weight"),
        "tp_size=1": (layout.tp == 1, r"accelerator\.(sequence|loss)_parallel"),
        "pp_size=1": (layout.pp == 1, r"accelerator\.pp_schedule"),
        "a constant rate": (config.lr_scheduler.name == "constant", r"lr_scheduler\.min_lr"),
        "a schedule other than wsd": (config.lr_scheduler.name != "wsd", r"lr_scheduler\.decay_ratio"),
        "no NPU": (kind != "npu", r"profiler\.(level|data_simplification|analysis)"),
        "no accelerator": (kind == "cpu", r"training\.empty_cache_.*|memory\.stacks"),
    }
    usual = Config(model=config.model, data=config.data).flat()
    changed = [key for key, value in config.flat().items() if value != usual[key]]
    for cause, (holds, pattern) in without.items():
        keys = [key for key in changed if holds and re.fullmatch(pattern, key)]
        idle[f"{', '.join(keys)} {'do' if len(keys) > 1 else 'does'} nothing with {cause}"] = bool(keys)
    return [text for text, holds in idle.items() if holds]
