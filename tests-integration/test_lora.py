import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

from hp_testkit import oracle
from hp_testkit.tiny import save_tiny
from runs import arguments, assert_lora_matches_plain_peft, command, train


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("gpt2", 2, {"accelerator.tp_size": 2}),
        ("phi3", 2, {"accelerator.tp_size": 2, "accelerator.sequence_parallel": True}),
        ("deepseek_v3", 1, {}),
        (
            "qwen2",
            1,
            {
                "lora.targets": ["q_proj", r"layers\.1\.mlp"],
                "lora.also_train": ["lm_head", "norm"],
                "lora.alpha": 3,
            },
        ),
    ],
    ids=str,
)
def test_lora_trains_as_peft_does(family, ranks, keys, models, config, chats):
    config |= keys | {"model.name_or_path": models(family), "lora.rank": 4, "optimizer.lr": 0.1}
    train(config, ranks)
    assert_lora_matches_plain_peft(config, chats)


def test_the_targets_are_printed_and_leave_out_routers_experts_and_the_head(models, config, capsys):
    train(config | {"model.name_or_path": models("qwen3_moe"), "lora.rank": 2})
    assert (
        "LoRA: rank 2, alpha 4, on q_proj (2), k_proj (2), v_proj (2), o_proj (2)\n"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("target", "said"), [("lm_head", "lora.also_train"), ("qq_proj", "There are q_proj")]
)
def test_a_target_that_cannot_be_had_is_refused(target, said, config, capsys):
    assert command("train", *arguments(config), "lora.rank=2", f"lora.targets=[{target}]") == 2
    assert said in capsys.readouterr().err


def test_a_sharded_bf16_run_resumes_and_exports_from_its_checkpoint(config, tmp_path):
    config |= {
        "lora.rank": 4,
        "lora.dropout": 0.1,
        "training.precision": "bf16",
        "lora.also_train": ["embed_tokens"],
    }
    train(config | {"output_dir": tmp_path / "whole"}, 2)
    train(config | {"training.stop_at_step": 1}, 2)
    train(config, 2)
    assert command("export", config["output_dir"], "--to", tmp_path / "export") == 0
    for ours, theirs in (
        ("model.safetensors", "model/model.safetensors"),
        ("adapter/adapter_model.safetensors",) * 2,
    ):
        found, expected = load_file(tmp_path / "export" / ours), load_file(tmp_path / "whole" / theirs)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    ids = torch.arange(9)[None]
    adapted = PeftModel.from_pretrained(
        oracle.load(config["model.name_or_path"]), tmp_path / "export/adapter"
    )
    torch.testing.assert_close(
        adapted(input_ids=ids).logits, oracle.load(tmp_path / "export")(ids).logits, atol=1e-4, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks"), [("gemma3_text", 1), ("qwen3", 2)])
def test_a_base_model_learns_to_stop_through_its_token_rows(family, ranks, config, tmp_path, capsys):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.content }}<done>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{% endif %}"
    )
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}]
    base = save_tiny(tmp_path / "base", family, chat_template=None)
    config |= {
        "model.name_or_path": base,
        "model.chat_template": template,
        "model.eos_token": "<done>",
        "data.source": oracle.write_chats(tmp_path / "one.jsonl", [chat]),
        "training.epochs": 30,
        "accelerator.tp_size": ranks,
        "lora.rank": 4,
        "optimizer.eps": 1e-8,
    }
    export = train(config, ranks).model_dir
    tokenizer, merged, plain = AutoTokenizer.from_pretrained(export), oracle.load(export), oracle.load(base)
    known = plain.get_input_embeddings().weight
    changed = (merged.get_input_embeddings().weight[: len(known)] != known).any(1).nonzero()
    assert tokenizer.convert_ids_to_tokens(changed) == ["<|im_start|>"]

    plain.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    adapted = PeftModel.from_pretrained(plain, config["output_dir"] / "adapter")
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    for folder in (export, config["output_dir"] / "adapter"):
        capsys.readouterr()
        assert command("chat", folder, "--prompt", "hi") == 0
        assert capsys.readouterr().out == "ok\n"
    assert command("verify", *arguments(config | {"accelerator.tp_size": 1})) == 0


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_adapters_are_recomputed(mode, config, chats):
    config |= {"lora.rank": 2, "model.activation_checkpointing": mode}
    train(config)
    assert_lora_matches_plain_peft(config, chats)
