"""hp-text-sft on the language model inside a vision or audio wrapper, as such models are published."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from hp_testkit import oracle, vision
from hp_testkit.tiny import CHATML, tiny_config, tiny_tokenizer, with_large_weights
from runs import arguments, command, train

slow = pytest.mark.slow
AUDIO = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
OTHERS = {
    "voxtral": {"audio_config": AUDIO},
    "llama4": {"vision_config": AUDIO | {"image_size": 28, "vision_output_dim": 8, "projector_input_dim": 8}},
    "aya_vision": {"vision_config": AUDIO},
}


def published(folder, family):
    """A wrapper's folder, with a tensor that transformers has no place for."""
    if family in OTHERS:
        text = tiny_config({"llama4": "llama4_text", "aya_vision": "cohere"}.get(family, "llama")).to_dict()
        config = tf.AutoConfig.for_model(family, text_config=text, **OTHERS[family])
        with_large_weights(lambda: tf.AutoModelForMultimodalLM.from_config(config)).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
    else:
        (vision.save_tiny_vlm(folder, family) / "chat_template.jinja").write_text(CHATML)
    model = tf.AutoModelForMultimodalLM.from_pretrained(folder, attn_implementation="eager")
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(3, 2)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model, tensors


@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_5", "mistral3", "voxtral"),
        *(pytest.param(f, marks=slow) for f in ("qwen3_5_moe", "gemma4", "lfm2_vl", "llama4", "aya_vision")),
    ],
)
def test_the_text_model_trains_and_the_export_keeps_all_else(family, config, chats, tmp_path, capsys):
    model, before = published(source := tmp_path / "source", family)
    export = train(config | {"model.name_or_path": source, "training.train_iters": 1}).model_dir
    assert "slower" not in capsys.readouterr().err
    start = oracle.weights_of(model)
    for part in ("vision", "visual", "audio", "projector"):
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= part not in name
    expected = oracle.train_plainly(model, [oracle.as_documents(chats[:5])], lr=0.02, eps=0.01)
    found = oracle.weights_of(tf.AutoModelForMultimodalLM.from_pretrained(export))
    for name, weight in expected.weights.items():
        assert (found[name] - weight).norm() <= 1e-3 * (weight - start[name]).norm(), name
    after = load_file(export / "model.safetensors")
    assert after.keys() == before.keys() and torch.equal(after["mtp.fc.weight"], before["mtp.fc.weight"])
    assert (export / "config.json").read_bytes() == (source / "config.json").read_bytes()
    assert command("chat", export, "--prompt", "hi", "--max-new-tokens", 2) == 0


@slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "mistral3"])
@pytest.mark.parametrize("keys", [{}, {"lora.rank": 2}], ids=str)
def test_a_wrapper_takes_new_tokens_and_is_verified(family, keys, config, tmp_path):
    published(source := tmp_path / "source", family)
    chat = [{"role": "user", "content": "up?"}, {"role": "assistant", "content": "<yes>"}]
    config |= keys | {"model.name_or_path": source, "model.new_tokens": ["<yes>"]}
    config["data.source"] = oracle.write_chats(tmp_path / "one.jsonl", [chat])
    assert command("verify", *arguments(config)) == 0
    export = train(config).model_dir
    ids = tf.AutoTokenizer.from_pretrained(export)("<yes>", return_tensors="pt")["input_ids"]
    assert tf.AutoModelForMultimodalLM.from_pretrained(export)(input_ids=ids).logits.isfinite().all()
    assert command("export", config["output_dir"], "--to", tmp_path / "again") == 0
    assert (tmp_path / "again/model.safetensors").read_bytes() == (export / "model.safetensors").read_bytes()
