"""What a run says about itself before its first step."""

from hp_data import Report
from hp_mesh import Device, MeshContext
from hp_trainer.commands.data import print_report
from hp_trainer.config.schema import Accelerator, Config, Lora, Loss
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
    print_report(Report(job.inputs.dataset, job.inputs.tokenizer), config.debug.check_dataset)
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
    if job.start:
        print(f"resuming after step {job.progress.step}, from {job.start.path}", flush=True)
    elif job.folder.metrics.exists():
        print(f"{job.folder.path} has no checkpoint, so the run starts from step 1", flush=True)


def _cautions(job: Job, mesh: MeshContext) -> list[str]:
    notes, positions = [], job.stage.family.max_positions
    if job.config.training.loss_aggregation == "rank_average":
        notes.append(
            "under rank_average the result depends on the number of data-parallel ranks, which is "
            f"{mesh.dp.size}"
        )
    if positions and job.inputs.dataset.longest > positions:
        notes.append(f"some samples are longer than the {positions} positions that the model was made for")
    if unused := job.weights.unused:
        notes.append(
            f"{len(unused)} tensors of the source, such as {unused[0]}, are not trained; the "
            "export keeps them"
        )
    return notes


def _idle_keys(config: Config, mesh: MeshContext) -> list[str]:
    """They are no error, since one config should serve every layout."""
    layout, sizes, usual = mesh.layout, config.accelerator, Accelerator()
    unsharded = max(layout.dp_shard, layout.edp_shard) == 1 and not config.fsdp_config.cpu_offload
    idle = {
        "fsdp_config.cpu_offload saves no memory on a CPU": config.fsdp_config.cpu_offload
        and mesh.device.type == "cpu",
        "accelerator.sequence_parallel does nothing with tp_size=1": sizes.sequence_parallel
        and layout.tp == 1,
        "accelerator.pp_schedule does nothing with pp_size=1": sizes.pp_schedule != usual.pp_schedule
        and layout.pp == 1,
        "debug.check_fsdp_runtime has nothing to check without FSDP": config.debug.check_fsdp_runtime
        and unsharded,
        "lora.rank is 0, so the other lora keys do nothing and all weights train": config.lora != Lora()
        and not config.lora.rank,
        "loss.mtp_weight does nothing with model.mtp_depth=0": config.loss.mtp_weight != Loss().mtp_weight
        and not config.model.mtp_depth,
    }
    return [text for text, holds in idle.items() if holds]
