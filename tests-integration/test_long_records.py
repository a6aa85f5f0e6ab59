"""Offloaded activations and MLPs in slices change no result, and save what they are meant to."""

import pytest
import torch

from adapted import assert_same_step, step_on
from hp_testkit import oracle
from hp_trainer import InputError, Trainer
from runs import assert_matches_plain_loop, nested, sizes, train

slow = pytest.mark.slow
OFFLOAD, SLICES = {"model.activation_checkpointing": "offload"}, {"model.mlp_chunk_tokens": 24}


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("gemma2", 1, OFFLOAD | SLICES),
        ("mixtral", 1, SLICES),
        ("llama", 2, OFFLOAD | SLICES | sizes(tp=2) | {"accelerator.sequence_parallel": True}),
        pytest.param("llama", 2, OFFLOAD, marks=slow),
        pytest.param("llama", 2, SLICES | sizes(tp=2), marks=slow),
        pytest.param("llama", 2, OFFLOAD | SLICES | sizes(cp=2), marks=slow),
        pytest.param("llama", 2, OFFLOAD | SLICES | sizes(pp=2), marks=slow),
        pytest.param("qwen3_moe", 2, OFFLOAD | SLICES | sizes(ep=2), marks=slow),
        pytest.param("llama", 1, SLICES | {"model.activation_checkpointing": "selective"}, marks=slow),
        *(pytest.param(f, 1, OFFLOAD | SLICES, marks=slow) for f in ("gpt2", "phi3", "gemma4_text", "lfm2")),
    ],
)
def test_training_equals_the_plain_loop(config, chats, models, family, ranks, keys):
    config |= keys | {"model.name_or_path": models(family)}
    train(config, ranks)
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
def test_a_scaled_embedding_works_from_the_host(config, chats, models, tmp_path):
    source = models("gemma3_text", tie_word_embeddings=False)
    keys = OFFLOAD | {"model.name_or_path": source, "lora.rank": 4}
    found = step_on(1, config | keys, chats, tmp_path / "out")
    assert_same_step(found, oracle.load(source), tmp_path / "out" / "adapter", chats)
    on_device = step_on(
        1, config | keys | {"model.activation_checkpointing": "full"}, chats, tmp_path / "full"
    )
    assert on_device[2] - found[2] == oracle.load(source).get_input_embeddings().weight.nbytes


def test_no_block_s_input_outlives_its_forward_and_no_mlp_sees_more_than_a_slice(config, chats):
    trainer = Trainer(nested({"model.name_or_path": config["model.name_or_path"]} | OFFLOAD | SLICES))
    model, inputs, widest, alive = trainer.module.model.model.model, [], [], []
    reference = torch.multiprocessing.reductions.StorageWeakRef
    model.layers[1].register_forward_pre_hook(lambda _, x: inputs.append(reference(x[0].untyped_storage())))
    model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: widest.append(x[0].shape[-2]))
    model.norm.register_forward_hook(lambda *_: alive.append(not inputs[-1].expired()))
    trainer.forward_backward(trainer.encode([{"messages": chat} for chat in chats]))
    assert alive == [False]
    assert max(widest) == 24


def test_slices_are_refused_where_no_mlp_is_known_to_take_them(config, models):
    with pytest.raises(InputError, match=r"model\.mlp_chunk_tokens does not go with"):
        train(config | SLICES | {"model.name_or_path": models("bloom")})
