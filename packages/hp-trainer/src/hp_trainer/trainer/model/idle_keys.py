"""Settings that would have no effect. Some are mistakes, and the others get a note."""

import importlib.util
import re

from hp_base import InputError
from hp_mesh import MeshContext
from hp_models import ModelWithLoss
from hp_trainer.config.schema import Config


def check_settings(config: Config, model: ModelWithLoss, world_size: int) -> None:
    """Refuse a monitor, profiler or sink that would record nothing."""
    trained, monitor = [name for name, p in model.model.named_parameters() if p.requires_grad], config.monitor
    for pattern in monitor.target if monitor.monitor_on else ():
        if not any(re.search(pattern, name) for name in trained):
            raise InputError(
                f"monitor.target: {pattern!r} matches no trainable parameter.\nThey are like {trained[0]}."
            )
    if monitor.embedding_local_norm_threshold and not model.model.get_input_embeddings().weight.requires_grad:
        raise InputError(
            "monitor.embedding_local_norm_threshold is set, and the embedding is frozen.\nRemove it."
        )
    for key, ranks in {
        "profiler.rank_ids": config.profiler.rank_ids or [0],
        "memory.dump_ranks": config.memory.dump_ranks,
    }.items():
        if ranks and min(ranks) >= world_size:
            raise InputError(f"{key}={ranks} names no rank of these {world_size}.\nRanks count from 0.")
    for module, extra, wanted in (
        ("wandb", "wandb", config.wandb.enabled),
        ("pyiceberg", "iceberg", config.metrics.iceberg),
    ):
        if wanted and importlib.util.find_spec(module) is None:
            raise InputError(f"these metrics need {module}.\nInstall the app's extra {extra}.")


def idle_keys(config: Config, mesh: MeshContext) -> list[str]:
    """Return a note for each key that does nothing here.

    That is no error, since one config serves every layout.
    """
    layout = mesh.layout
    unsharded = max(layout.dp_shard, layout.edp_shard) == 1 and not config.fsdp_config.cpu_offload
    idle = {
        "model.freeze=[] frees nothing under LoRA; lora.also_train trains whole modules": config.lora.rank
        and config.model.freeze == [],
        "fsdp_config.cpu_offload saves no memory on a CPU": config.fsdp_config.cpu_offload
        and mesh.traits.is_host,
        "data.share_prefixes does nothing with one sample a micro-batch": config.data.share_prefixes is True
        and (not config.data.packing or config.training.micro_batch_size == 1),
        "data.shuffle_buffer does nothing without data.streaming": not config.data.streaming
        and config.data.shuffle_buffer != type(config.data).model_fields["shuffle_buffer"].default,
        "debug.check_fsdp_runtime has nothing to check without FSDP": config.debug.check_fsdp_runtime
        and unsharded,
    }
    # Each entry has a condition, and a pattern for the keys that do nothing under it.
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
        "neither checkpoint.export=best nor early stopping": (
            config.checkpoint.export != "best" and not config.training.early_stopping_patience,
            r"checkpoint\.best_metric",
        ),
        "no generation.endpoint": (
            not config.generation.endpoint,
            r"generation\.(adapter_dir|max_logprob_gap)",
        ),
        "tp_size=1": (layout.tp == 1, r"accelerator\.(sequence|loss)_parallel"),
        "pp_size=1": (layout.pp == 1, r"accelerator\.pp_schedule"),
        "a constant rate": (config.lr_scheduler.name == "constant", r"lr_scheduler\.min_lr"),
        "a schedule other than wsd": (config.lr_scheduler.name != "wsd", r"lr_scheduler\.decay_ratio"),
        "no NPU": (not mesh.traits.has_own_profiler, r"profiler\.(level|data_simplification|analysis)"),
        "no accelerator": (mesh.traits.is_host, r"training\.empty_cache_.*|memory\.stacks"),
    }
    usual = type(config)(model=config.model, data=config.data).flat() | config.defaults
    changed = [key for key, value in config.flat().items() if value != usual[key]]
    for cause, (holds, pattern) in without.items():
        keys = [key for key in changed if holds and re.fullmatch(pattern, key)]
        idle[f"{', '.join(keys)} {'do' if len(keys) > 1 else 'does'} nothing with {cause}"] = bool(keys)
    return [text for text, holds in idle.items() if holds]
