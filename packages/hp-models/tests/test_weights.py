import hashlib
import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hp_mesh import Layout, MeshContext
from hp_models import (
    ExecutionPath,
    Lora,
    ModelError,
    ModelSource,
    ModelWithLoss,
    Objective,
    PretrainedLoader,
    build_model,
    dither,
    export_model,
    probe,
)
from hp_models.io.tensor_files import TensorFiles, write_safetensors
from hp_parallel import ParallelConfig, distribute
from hp_testkit import oracle
from hp_testkit.tiny import FAMILIES, VOCABULARY, save_tiny, tiny_model


def start_from(folder, **options):
    source = ModelSource(str(folder))
    model = build_model(source.config, **options)
    start, loaded = PretrainedLoader(source, model), {}
    start.load(loaded.__setitem__, buffers_of=model)
    return model, start, loaded


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_loading_gives_what_from_pretrained_does_and_export_gives_it_back(family, tmp_path):
    folder = save_tiny(tmp_path / "source", family)
    model, start, loaded = start_from(folder)
    expected = oracle.load(folder)
    assert all(parameter.is_meta for parameter in model.parameters())
    torch.testing.assert_close(loaded, oracle.weights_of(expected), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)

    export_model(start, loaded, lambda name: loaded[name] * 2, tmp_path / "export")
    doubled = {key: 2 * tensor for key, tensor in load_file(folder / "model.safetensors").items()}
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), doubled, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_other_file_layouts_load(form, tmp_path):
    save_tiny(tmp_path, "mixtral")
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    if form == "pickle":
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    else:
        write_safetensors(tensors.items(), tmp_path, shard_bytes=20_000)
        assert len(list(tmp_path.glob("*.safetensors"))) > 5
    expected = oracle.weights_of(tiny_model("mixtral"))
    torch.testing.assert_close(start_from(tmp_path)[2], expected, rtol=0, atol=0)
    torch.testing.assert_close(oracle.weights_of(oracle.load(tmp_path)), expected, rtol=0, atol=0)


def test_new_rows_start_as_the_mean_of_the_old(tmp_path):
    loaded = start_from(save_tiny(tmp_path, "qwen3"), min_vocab_size=VOCABULARY + 2)[2]
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        torch.testing.assert_close(loaded[name][VOCABULARY:], loaded[name][:VOCABULARY].mean(0).expand(2, -1))


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda t: {key: value for key, value in t.items() if key != NORM}, f"no file holds {NORM}"),
        (lambda t: t | {NORM: torch.ones(5)}, r"is \(5,\) in the files, and \(32,\) by the config"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, "is quantized"),
        (lambda t: t | {"lm_head.weight": -t["model.embed_tokens.weight"]}, "two different tensors"),
    ],
)
def test_files_that_do_not_fit_are_refused(change, said, tmp_path):
    rewrite(save_tiny(tmp_path), change)
    with pytest.raises(ModelError, match=said):
        start_from(tmp_path)


def test_a_cut_file_is_named(tmp_path):
    file = save_tiny(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError, match="model.safetensors cannot be read"):
        start_from(tmp_path)


def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    _, start, loaded = start_from(save_tiny(tmp_path / "source"))
    export_model(start, loaded, loaded.__getitem__, tmp_path / "export")
    with pytest.raises(ModelError, match="too large for fp16"):
        export_model(start, loaded, lambda name: loaded[name] * 1e9, tmp_path / "export", dtype=torch.float16)
    torch.testing.assert_close(oracle.weights_of(oracle.load(tmp_path / "export")), loaded)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "source"]


@pytest.mark.parametrize("in_file", [True, False])
def test_the_adapter_has_the_pretrained_buffers_of_its_whole_modules(in_file, tmp_path):
    bias, folder = "model.layers.1.mlp.gate.e_score_correction_bias", save_tiny(tmp_path / "a", "deepseek_v3")
    expected = torch.tensor([0.5, -1.0, 2.0, 0.25]) if in_file else torch.zeros(4)
    rewrite(folder, lambda t: t | {bias: expected} if in_file else {k: t[k] for k in t if k != bias})
    model, loader, _ = start_from(folder)
    wrapped = ModelWithLoss(model, ExecutionPath("eager"), lora=Lora(rank=2, alpha=2, also_train=["gate"]))
    # The live buffer may never have been loaded, or may have been replaced by a move to a device.
    model.get_buffer(bias).fill_(torch.nan)
    trained = {name: torch.zeros(p.shape) for name, p in model.named_parameters() if p.requires_grad}
    export_model(loader, trained, trained.__getitem__, tmp_path / "export", adapter=wrapped.adapter)
    found = load_file(tmp_path / "export/adapter/adapter_model.safetensors")[f"base_model.model.{bias}"]
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("init_device", "scratch_seed"), [("meta", None), ("cpu", 1)])
def test_the_random_state_and_logging_are_left_as_they_were(init_device, scratch_seed, tmp_path, caplog):
    save_tiny(tmp_path, "mixtral", router_jitter_noise=0.1)
    caplog.set_level(logging.NOTSET, "transformers")
    before = torch.get_rng_state()
    source = ModelSource(str(tmp_path))
    path = probe(source.config)
    model = build_model(source.config, attention=path.attention, init_device=init_device)
    loader = PretrainedLoader(source, model, scratch_seed=scratch_seed)
    options = {"objective": Objective(mtp_depth=1, moe_balance_weight=1), "lora": Lora(rank=2, alpha=2)}
    ModelWithLoss(model, path, **options).load(loader, {}.__setitem__, seed=0, wanted=bool)
    ModelWithLoss(tiny_model("mixtral"), path, **options)
    assert torch.equal(torch.get_rng_state(), before)
    assert logging.getLogger("transformers").level == logging.NOTSET


@pytest.mark.parametrize("trained", [True, False])
def test_a_parameter_that_transformers_keeps_in_fp32_computes_in_fp32(trained, tmp_path):
    source = ModelSource(str(save_tiny(tmp_path, "deepseek_v3")))
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    if all(parameter.dtype == torch.bfloat16 for parameter in plain.parameters()):
        pytest.skip("this transformers keeps only buffers of DeepSeek-V3 in fp32")
    model = build_model(source.config, dtype=torch.bfloat16).requires_grad_(trained)
    loader = PretrainedLoader(source, model)
    mesh = MeshContext(Layout.fit(1), torch.device("cpu"))
    parameters = distribute(model, model.model.layers, mesh, ParallelConfig(compute_dtype=torch.bfloat16))
    loader.load(parameters.assign, buffers_of=model)
    parameters.after_update()
    torch.testing.assert_close(dict(model.named_parameters()), dict(plain.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("box", [(0, 5, 0, 301, 0, 307), (1, 3, 0, 301, 0, 307), (2, 5, 100, 250, 7, 30)])
def test_any_part_is_dithered_as_within_the_whole(box):
    whole, part = torch.randn(5, 301, 307).bfloat16(), tuple(map(slice, box[::2], box[1::2]))
    table = np.frombuffer(hashlib.shake_128(b"w").digest(2 * 65521), np.int16).clip(min=-32767)
    bits = whole.float().view(torch.int32) + torch.from_numpy(np.resize(table, whole.shape))
    assert torch.equal(dither("w", whole), bits.view(torch.float32).where(whole != 0, 0))
    assert torch.equal(dither("w", whole[part], box[::2], whole.shape), dither("w", whole)[part])


@pytest.mark.parametrize("rows", [slice(0, 10), slice(10, 20), slice(20, 32), slice(0, 32)])
def test_a_slice_of_stacked_experts_reads_only_their_files(rows, tmp_path, monkeypatch):
    model, start, whole = start_from(save_tiny(tmp_path, "qwen3_moe", num_experts=12))
    keys, read, stacks = [], TensorFiles.read, {}
    monkeypatch.setattr(TensorFiles, "read", lambda files, key: keys.append(key) or read(files, key))
    start.load(stacks.__setitem__, buffers_of=model, lazily=True)
    box = (slice(9, 11), rows, slice(3, 9))
    for name in ("gate_up_proj", "down_proj"):
        name = f"model.layers.1.mlp.experts.{name}"
        assert torch.equal(stacks[name][box], whole[name][box])
    assert {key.split(".")[5] for key in keys if ".experts." in key} == {"9", "10"}
