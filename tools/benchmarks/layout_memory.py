"""What a rank really holds under each axis, on CPU ranks. docs/performance.md gives the method.

uv run python tools/benchmarks/layout_memory.py [--ranks 1 2 4]
"""

import argparse
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoConfig

from hp_data import Sample
from hp_mesh import local_part
from hp_models import ExecutionPath
from hp_parallel import ParallelConfig
from hp_testkit.ranks import run_ranks
from hp_trainer.config.reading import validate
from hp_trainer.optim.adamw import AdamW
from hp_trainer.runtime.mesh import open_mesh
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import default_engine
from hp_trainer.trainer.model.builder import ModelBuilder, plan_of

SHAPE = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 16}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 4}
TOKENS = 2048
# The key that takes the number of ranks, the family, and what is counted.
CASES = {
    "FSDP": ("fsdp_config.dp_shard_size", "llama", "all state"),
    "TP": ("accelerator.tp_size", "llama", "all state"),
    "PP": ("accelerator.pp_size", "llama", "all state"),
    "EP": ("accelerator.ep_size", "mixtral", "experts' state"),
    "CP": ("accelerator.cp_size", "llama", "saved activations"),
}


def storages(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    return {(s := local_part(tensor).untyped_storage()).data_ptr(): s.nbytes() for tensor in tensors}


def measure(axis: str, ranks: int) -> int:
    key, family, counted = CASES[axis]
    config = validate(
        {"model": {"name_or_path": "-"}, "data": {"source": "-"}, "training": {"device": "cpu"}},
        [(key, ranks)],
    )
    with open_mesh(config) as (mesh, _):
        model = ModelBuilder(config, AutoConfig.for_model(family, **SHAPE), ExecutionPath()).build().trainable
        plan, parallel = plan_of(config, model, mesh.layout), ParallelConfig(reshard_after_forward=False)
        engine = default_engine(model, plan, mesh, parallel, config)
        parameters = engine.weights.trainable
        for parameter in parameters.values():
            local_part(parameter).normal_(std=0.02)
        engine.weights.after_update()
        optimizer = AdamW(parameters, list(parameters), config.optimizer)
        if counted != "saved activations":
            names = [name for name in parameters if counted == "all state" or ".experts." in name]
            return sum(
                storages(t for name in names for t in (parameters[name], *optimizer.moments[name])).values()
            )

        saved: list[torch.Tensor] = []

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            weight = tensor if tensor._base is None else tensor._base
            saved.extend([] if isinstance(weight, torch.nn.Parameter) else [tensor])
            return tensor

        document = Sample(np.arange(TOKENS, dtype=np.int32) % 1000, np.ones(TOKENS, np.float32))
        batch = GlobalBatch.pack([document], replace(engine.needs, max_tokens=TOKENS), mesh.dp)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            engine.forward_backward(batch.micro_batches, batch.normalizer)
        return sum(storages(saved).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    counts = parser.parse_args().ranks
    print("MiB on the fullest rank, and its share of the first figure")
    for axis, (_, _, counted) in CASES.items():
        sizes = [max(run_ranks(ranks, measure, axis, ranks)) for ranks in counts]
        cells = (
            f"{n} ranks {size / 2**20:7.1f} ({size / sizes[0]:.3f})"
            for n, size in zip(counts, sizes, strict=True)
        )
        print(f"{axis:<5} {counted:<18}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
