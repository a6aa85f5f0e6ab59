from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from hp_data import Sample
from hp_mesh import Device, Layout, traits_of
from hp_models import ExecutionPath
from hp_testkit.tiny import tiny_config
from hp_trainer.config.reading import validate
from hp_trainer.memory import auto
from hp_trainer.memory.estimate import Footprint
from hp_trainer.optim.groups import group_parameters
from hp_trainer.trainer.model.builder import ModelBuilder, plan_of
from hp_trainer.trainer.model.spec import DataProfile

LONGEST, SLOWER = 2048, ["none", "selective", "full"]


def config_with(keys):
    return validate(
        {"model": {"name_or_path": "-"}, "data": {"source": "-"}},
        ({"training.global_batch_size": 512} | keys).items(),
    )


@pytest.fixture(scope="module")
def footprint():
    shape = tiny_config("llama", hidden_size=1024, intermediate_size=4096, num_hidden_layers=16)
    stage = ModelBuilder(config_with({}), shape, ExecutionPath()).build().trainable

    def of(config):
        groups = group_parameters(stage.model, config.optimizer)
        return Footprint.of(stage, plan_of(config, stage, Layout()), Layout(), torch.bfloat16, groups)

    return of


@pytest.mark.parametrize(("prompt", "layers_beside_the_head"), [(1, 2), (50, 5), (99, 8)])
def test_a_pipelines_last_stage_takes_more_layers_where_few_tokens_reach_the_head(
    prompt, layers_beside_the_head
):
    """The head has twelve layers' weights, and there are sixteen layers."""
    shape = tiny_config("llama", num_hidden_layers=16)
    layer = ModelBuilder(config_with({}), shape, ExecutionPath()).build().trainable.blocks[0]
    shape.vocab_size = 12 * sum(p.numel() for p in layer.parameters()) // shape.hidden_size
    sample = Sample(np.ones(100, np.int32), np.float32(np.arange(100) >= prompt))
    data = DataProfile(100, None, [], lambda: [[sample]])
    builder = ModelBuilder(config_with({}), shape, ExecutionPath(), target_share=data.target_share)
    _, last = plan_of(builder.config, builder.build().trainable, Layout.fit(2, pp=2)).stages
    assert sum(".layers." in name for name in last) == layers_beside_the_head


def chosen(size, gigabytes, keys=None, longest=LONGEST):
    device = Device(torch.device("cuda"), "a GPU", True, int(gigabytes * 2**30), None)
    parallel, tokens = auto.choose(size, device, config_with(keys or {}), torch.bfloat16, longest)
    return parallel.activation_checkpointing, tokens


def test_auto_recomputes_only_what_does_not_fit_and_then_fills_the_memory(footprint):
    size, seen = footprint(config_with({})), []
    for gigabytes in [40, 20, *(quarters / 4 for quarters in range(40, 22, -1))]:
        mode, tokens = chosen(size, gigabytes)
        room = 0.8 * gigabytes * 2**30 - size.on_device(offload=False)
        assert max(tokens, LONGEST) * size.per_token(mode) <= room
        assert all(LONGEST * size.per_token(faster) > room for faster in SLOWER[: SLOWER.index(mode)])
        assert tokens == traits_of("cuda").most_tokens or (tokens + 256) * size.per_token(mode) > room
        seen.append(SLOWER.index(mode))
    assert set(seen) == {0, 1, 2}
    assert all(a <= b for a, b in pairwise(seen))


def test_auto_works_around_the_setting_that_is_given(footprint):
    size = footprint(config_with({}))
    mode, tokens = chosen(size, 10)
    assert mode == "none"
    assert chosen(size, 10, {"training.micro_batch_tokens": 4 * tokens}) == ("full", 4 * tokens)
    mode, more = chosen(size, 10, {"model.activation_checkpointing": "full"})
    assert mode == "full"
    assert more > tokens


def test_an_accelerator_recomputes_before_it_takes_tiny_micro_batches(footprint):
    size = footprint(config_with({}))
    assert chosen(size, 6.5, {"training.micro_batch_tokens": 512}, longest=100)[0] == "none"
    mode, tokens = chosen(size, 6.5, longest=100)
    assert mode != "none"
    assert tokens >= 2048
    assert chosen(size, 5.2) == ("offload", LONGEST)


def test_muon_counts_one_moment_for_its_matrices(footprint):
    adamw, muon = (footprint(config_with({"optimizer.name": name})) for name in ("adamw", "muon"))
    assert adamw.state == 16 * adamw.whole
    assert muon.state == pytest.approx(12 * muon.whole, rel=0.01)


SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "1B": (128256, 2048, 8192, 16, 32, 8, 64),
    "3B": (128256, 3072, 8192, 28, 24, 8, 128),
    "4B": (151936, 2560, 9728, 36, 32, 8, 128),
    "8B": (128256, 4096, 14336, 32, 32, 8, 128),
}


def choices_on_h100(name, rank, gpus):
    """For a step of 8 records whose longest has 600, 4,096 and 8,192 tokens."""
    sizes = dict(zip([*SIZES.split(), "head_dim"], SHAPES[name], strict=True))
    config = config_with({"lora.rank": rank, "training.global_batch_size": 8})
    shape = tiny_config("llama", tie_word_embeddings=name != "8B", **sizes)
    stage = ModelBuilder(config, shape, ExecutionPath(), torch.bfloat16).build().trainable
    groups, device = (
        group_parameters(stage.model, config.optimizer),
        Device(torch.device("cuda"), "H100", True, 81559 << 20, None),
    )
    size, whole = (
        replace(Footprint.of(stage, plan_of(config, stage, one), one, torch.bfloat16, groups), compiled=True)
        for one in (Layout.fit(gpus), Layout.fit(gpus, dp_shard=1))
    )
    for longest in (600, 4096, 8192):
        replicas = whole if auto.may_replicate(size, device, config) else None
        own, tokens = auto.choose(size, device, config, torch.bfloat16, longest, replicas=replicas)
        weights = "replicas" if own.replicate else "reshard" if own.reshard_after_forward else "gathered"
        words = own.activation_checkpointing, own.mlp_chunk_tokens and "slices", tokens, gpus > 1 and weights
        yield " ".join(map(str, filter(None, words)))


@pytest.mark.parametrize(
    ("name", "rank", "gpus", "expected"),
    [
        ("1B", 0, 1, "none 4864 / none 16384 / none 16384"),
        ("1B", 0, 8, "none 768 gathered / none 4096 gathered / none 8192 gathered"),
        ("3B", 0, 1, "none 3840 / selective 4608 / full 16384"),
        ("4B", 0, 1, "full 2048 / full 4096 / offload slices 8192"),
        ("8B", 16, 1, "none 4864 / none 10752 / none 10752"),
        ("8B", 0, 2, "full 2048 reshard / full 4096 reshard / full 8192 reshard"),
        ("8B", 0, 8, "none 768 gathered / none 4096 gathered / none 8192 reshard"),
        ("8B", 16, 8, "none 768 replicas / none 4096 replicas / none 8192 replicas"),
    ],
)
def test_the_choices_on_an_h100(name, rank, gpus, expected):
    assert " / ".join(choices_on_h100(name, rank, gpus)) == expected
