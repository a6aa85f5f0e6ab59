"""What graph mode lacks: its rows of the support table."""

from hp_trainer.extending import UNPACKED, Limit

_MODE, _FIX = "graph mode", "Use hp-text-sft"

LIMITS = (
    Limit(
        "graph.dp_mode=hsdp",
        "no `graph.fsdp_degree`",
        "it needs the number of ranks that share one copy",
        "Set graph.fsdp_degree",
        lambda case: case.config.flat()["graph.dp_mode"] == "hsdp" and not case.config.dp_shard_size,
    ),
    Limit(
        "accelerator.cp_size, pp_size or ep_size",
        _MODE,
        "it has no passes for them",
        "Use FSDP and TP, or hp-text-sft",
        lambda case: (
            max(case.layout.cp, case.layout.pp, case.layout.ep, case.config.fsdp_config.edp_shard_size or 1)
            > 1
        ),
    ),
    Limit(
        "fsdp_config.cpu_offload, debug.check_fsdp_runtime or training.empty_cache_before_backward",
        _MODE,
        "they act between steps that the graph has joined",
        _FIX,
        lambda case: (
            case.config.fsdp_config.cpu_offload
            or case.config.debug.check_fsdp_runtime
            or case.config.training.empty_cache_before_backward
        ),
    ),
    Limit(
        "quantized weights",
        "graph mode on several ranks",
        "it has no passes that shard them",
        _FIX,
        lambda case: case.model.frozen.formats and case.layout.world_size > 1,
    ),
    Limit(
        "model.activation_checkpointing=offload or model.mlp_chunk_tokens",
        _MODE,
        "it has no passes for them",
        _FIX,
        lambda case: (
            case.config.activation_checkpointing == "offload"
            or case.config.model.mlp_chunk_tokens not in ("auto", 0)
        ),
    ),
    Limit(
        "monitor.embedding_local_norm_threshold",
        "graph mode on several data-parallel ranks",
        "gradients leave the graph reduced",
        "Use monitor.global_norm_spike_threshold",
        lambda case: case.config.monitor.embedding_local_norm_threshold and case.layout.dp > 1,
    ),
    Limit(
        f"stateful layers, keys and values that layers share, or {UNPACKED}",
        _MODE,
        "they loop over lengths, or hand tensors on by a side effect",
        _FIX,
        lambda case: not case.model.capabilities.compilation,
    ),
    Limit(
        "longrope, dynamic RoPE or layerdrop",
        _MODE,
        "they branch on a tensor's values",
        _FIX,
        lambda case: (
            case.model.family.rope_changes_above
            or case.model.family.rope_grows
            or case.model.family.drops_layers
        ),
    ),
)
