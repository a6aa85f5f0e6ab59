"""Other tools' configs. test_converted.py, among the integration tests, trains the results."""

import json
import re
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import pytest
import transformers
import yaml

from hp_convert.table import load_table
from hp_data import DataConfig, read_records
from hp_testkit.tiny import tiny_tokenizer
from hp_trainer import App, InputError, main
from hp_trainer.cli.converting import converted as convert
from hp_trainer.config.reading import read_text
from hp_trainer.config.schema import Config
from hp_trainer.config.values import keys_of

APP = App(name="hp-text-sft", module="none", description="")
FACTORY = "model_name_or_path: m\nstage: sft\ndataset: plain\n"
AXOLOTL = "base_model: m\nlearning_rate: 1e-4\ndatasets: [{path: me/set, type: alpaca}]\n"
TRL = "model_name_or_path: m\ndataset_name: me/set\n"
OPEN_R1 = TRL + "reward_funcs: [accuracy]\n"
SWIFT = "model: m\ndataset: [data/plain.json#8]\n"
INFO = {
    "plain": {"file_name": "plain.json"},
    "hub": {"hf_hub_url": "me/set", "subset": "en", "split": "sft", "num_samples": 5},
    "odd": {"file_name": "odd.csv", "columns": {"prompt": "title", "query": "body", "response": "reply"}},
    "two": {
        "file_name": "two.json",
        "columns": {"prompt": "instruction", "query": "input", "response": "response"},
    },
    "pictures": {"file_name": "p.json", "formatting": "sharegpt", "columns": {"images": "images"}},
    "tagged": {"file_name": "t.json", "formatting": "sharegpt", "tags": {"user_tag": "gpt"}},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(INFO))
    rows = [{"instruction": f"I{n}", "input": "", "output": "O", "system": "S"} for n in range(80)]
    (tmp_path / "data/plain.json").write_text(json.dumps(rows))
    return tmp_path


def converted(base, more=""):
    """Return the result's values by dotted key, and its text with the comments' lines joined."""
    Path("in.yaml").write_text(
        yaml.safe_dump(yaml.safe_load(base) | (yaml.safe_load(more) or {}), sort_keys=False)
    )
    text, flat = convert(Path("in.yaml"), APP), {}
    assert yaml.safe_load(text) == read_text(text, "out")
    for name, part in read_text(text, "out").items():
        flat |= (
            {f"{name}.{key}": value for key, value in part.items()}
            if isinstance(part, dict)
            else {name: part}
        )
    return flat, text.replace("\n#   ", " ")


CASES = [
    (
        FACTORY,
        "",
        {
            "lora.rank": 8,
            "training.epochs": 3,
            "optimizer.lr": 5e-5,
            "lr_scheduler.name": "linear",
            "data.max_seq_len": 2048,
            "data.too_long": "shorten",
            "training.global_batch_size": 8,
            "data.source": "data/plain.json",
        },
    ),
    (
        FACTORY,
        "{per_device_train_batch_size: 2, gradient_accumulation_steps: 3}",
        {"training.global_batch_size": 6},
    ),
    (
        FACTORY,
        "{finetuning_type: full, lora_rank: 4, weight_decay: 0.1}",
        {"lora.rank": None, "optimizer.groups": [{"match": "(?i)norm|bias|ln_", "weight_decay": 0}]},
    ),
    (
        FACTORY,
        "{max_steps: 40, num_train_epochs: 2, save_steps: 0.25}",
        {"training.train_iters": 40, "training.epochs": None, "checkpoint.every_steps": 10},
    ),
    (FACTORY, "{lr_scheduler_type: constant, warmup_steps: 5}", {"lr_scheduler.warmup_steps": None}),
    (FACTORY, "{warmup_steps: 0.1}", {"lr_scheduler.warmup_ratio": 0.1}),
    (
        FACTORY,
        "{lora_target: 'q_proj, v_proj', loraplus_lr_ratio: 16}",
        {"lora.targets": ["q_proj", "v_proj"], "optimizer.groups": [{"match": "lora_B", "lr": 8e-4}]},
    ),
    (FACTORY, "{dataset: hub}", {"data.source": "hf://datasets/me/set?subset=en&split=sft&sample=5"}),
    (
        FACTORY,
        "{dataset: odd}",
        {"data.columns": {"user": ["{title}\n{body}", "body", "title"], "assistant": "reply"}},
    ),
    (
        FACTORY,
        "{val_size: 20, eval_steps: 5}",
        {"data.source": "data/plain.json", "data.eval_fraction": 0.25, "training.eval_steps": 5},
    ),
    (
        FACTORY,
        "{eval_steps: 5, load_best_model_at_end: true}",
        {"training.eval_steps": None, "checkpoint.export": None},
    ),
    (
        FACTORY,
        "{dataset: 'plain,plain', mix_strategy: interleave_over, interleave_probs: '0.75,0.25'}",
        {"data.source": [{"source": "data/plain.json", "weight": weight} for weight in (0.75, 0.25)]},
    ),
    (
        FACTORY,
        "{stage: dpo, pref_loss: simpo}",
        {"method": "simpo", "preference.beta": 0.1, "preference.margin": 0.5},
    ),
    (
        FACTORY,
        "{stage: dpo, adapter_name_or_path: a}",
        {"model.name_or_path": "a", "preference.reference": "m", "lora.rank": None},
    ),
    (FACTORY, "{stage: kto, kto_chosen_weight: 2}", {"method": "kto", "preference.good_weight": 2}),
    (
        FACTORY,
        "{finetuning_type: freeze, freeze_trainable_layers: -2}",
        {"model.freeze": [r"^(?!.*(\.(0|1)\.))"]},
    ),
    (
        FACTORY,
        "{dataset: pictures, template: qwen2_vl, image_max_pixels: 78400}",
        {"data.max_image_tokens": 100},
    ),
    (
        FACTORY,
        "{mask_history: true, quantization_bit: 4, fp16: true}",
        {"data.train_on": "last_turn", "model.quantization": "nf4", "training.precision": "fp16"},
    ),
    (
        AXOLOTL,
        "",
        {
            "data.max_seq_len": 512,
            "data.too_long": "drop",
            "lr_scheduler.warmup_ratio": 0.03,
            "training.global_batch_size": 1,
            "optimizer.lr": 1e-4,
            "data.source": "hf://datasets/me/set?split=train",
        },
    ),
    (
        AXOLOTL,
        "{adapter: qlora, lora_r: 4, lora_target_modules: [a], lora_target_linear: true}",
        {"lora.rank": 4, "lora.targets": None, "model.quantization": "nf4"},
    ),
    (
        AXOLOTL,
        "{optimizer: paged_adamw_8bit, cosine_min_lr_ratio: 0.1}",
        {"optimizer.name": "adamw_8bit", "lr_scheduler.min_lr": 1e-5},
    ),
    (
        AXOLOTL,
        "{sample_packing: true, sequence_len: 4096, micro_batch_size: 2}",
        {"training.global_batch_size": 16},
    ),
    (
        AXOLOTL,
        "{datasets: [{path: json, data_files: [a.json, b.json], type: completion, field: body}]}",
        {"data.source": ["a.json", "b.json"], "data.columns": {"text": "body"}, "data.too_long": "auto"},
    ),
    (
        AXOLOTL,
        "{datasets: [{path: c.jsonl, type: chat_template, field_messages: dialog, train_on_eos: turn}]}",
        {"data.source": "c.jsonl", "data.columns": {"messages": "dialog"}},
    ),
    (
        AXOLOTL,
        "{unfrozen_parameters: [lm_head.weight, 'model.layers.1.+']}",
        {"model.freeze": [r"^(?!lm_head\.weight|model\.layers\.1.+)"]},
    ),
    (
        AXOLOTL,
        r"{unfrozen_parameters: ['^model\.norm\..*']}",
        {"model.freeze": [r"^(?!^model\.norm\.\.*)"]},
    ),
    (AXOLOTL, "{adapter: lora, lora_r: 4, load_in_4bit: true}", {"model.quantization": None}),
    (AXOLOTL, "{dataset_exact_deduplication: true}", {"data.deduplicate": True}),
    (FACTORY, "{enable_thinking: false, template: qwen3}", {"data.strip_reasoning": True}),
    (FACTORY, "{add_special_tokens: <a>}", {"lora.also_train": ["embed_tokens", "lm_head"]}),
    (
        OPEN_R1,
        "{system_prompt: Think., dataset_prompt_column: problem}",
        {
            "method": "grpo",
            "grpo.rewards": ["number_match"],
            "grpo.beta": 0.04,
            "data.system": "Think.",
            "data.columns": {"user": "problem", "assistant": "solution"},
        },
    ),
    (
        SWIFT,
        "{system: Be brief., max_length: 99}",
        {
            "data.source": "data/plain.json?sample=8",
            "data.system": "Be brief.",
            "data.too_long": "drop",
            "lora.rank": 8,
            "optimizer.lr": 1e-4,
            "training.global_batch_size": 16,
        },
    ),
    (
        SWIFT,
        "{rlhf_type: dpo, beta: 0.3, tuner_type: full}",
        {"method": "dpo", "preference.beta": 0.3, "lora.rank": None},
    ),
    (
        TRL,
        "{use_peft: true, lora_target_modules: [lm_head, q_proj], lora_modules_to_save: [lm_head]}",
        {"lora.targets": ["q_proj"], "lora.also_train": ["lm_head"]},
    ),
    (
        AXOLOTL,
        "{train_on_inputs: true, datasets: [{path: a, type: completion}, {path: b, type: chat_template}]}",
        {"data.train_on": "all"},
    ),
    (
        AXOLOTL,
        "{datasets: [{path: a, type: {system_prompt: S}}, {path: b, type: {system_prompt: S}}]}",
        {"data.system": "S"},
    ),
    (TRL, "{reward_funcs: [r.f], shuffle_dataset: false}", {"data.shuffle": False}),
    (TRL, "{shuffle_dataset: false}", {"data.shuffle": None}),
    (
        AXOLOTL,
        "{rl: grpo, rl_beta: 0.04, micro_batch_size: 8, trl: {reward_funcs: [a.f]}}",
        {"grpo.beta": 0.04},
    ),
    (AXOLOTL, "{max_steps: 4000}", {"lr_scheduler.warmup_steps": 100, "lr_scheduler.warmup_ratio": None}),
    (AXOLOTL, "{max_steps: 3000}", {"lr_scheduler.warmup_steps": None, "lr_scheduler.warmup_ratio": 0.03}),
    (AXOLOTL, "{dp_shard_size: 4, context_parallel_size: 2}", {"fsdp_config.dp_shard_size": 8}),
    (
        FACTORY,
        "{use_muon: true, pure_bf16: true}",
        {"optimizer.name": "muon", "training.master_weights": None},
    ),
    (TRL, "{packing: true, packing_strategy: wrapped}", {"data.too_long": "auto"}),
    (TRL, "{dataset_text_field: body}", {"data.columns": {"text": "body"}, "data.too_long": "cut"}),
    (TRL, "{reward_funcs: [r.f], num_iterations: 2, warmup_steps: 10}", {"lr_scheduler.warmup_steps": 5}),
    (
        TRL,
        "{teacher_model_name_or_path: t, lmbda: 0, max_length: 99}",
        {"distill.beta": 0.5, "distill.temperature": 0.9, "optimizer.lr": 2e-5, "data.max_seq_len": 99},
    ),
    (AXOLOTL, "{rl: simpo}", {"preference.sft_weight": 1, "preference.beta": 0.1}),
    (
        AXOLOTL,
        "{rl: grpo, micro_batch_size: 8, trl: {num_generations: 4, beta: 0.1, reward_funcs: [a.b.f]}}",
        {"grpo.rewards": ["a.b:f"], "grpo.beta": 0.1, "training.global_batch_size": 2},
    ),
    (TRL, "", {"method": None, "data.train_on": "all", "data.max_seq_len": 1024, "optimizer.lr": 2e-5}),
    (
        TRL,
        "{use_peft: true, assistant_only_loss: true, max_length: null}",
        {"lora.rank": 16, "lora.dropout": 0.05, "data.train_on": "assistant", "data.max_seq_len": None},
    ),
    (
        TRL,
        "{dataset_config: en, eval_strategy: steps, eval_steps: 9}",
        {"data.eval_source": "hf://datasets/me/set?subset=en&split=test", "training.eval_steps": 9},
    ),
    (
        TRL,
        "{eval_strategy: no, beta: 0.3}",
        {"method": "dpo", "preference.beta": 0.3, "optimizer.lr": 1e-6, "data.eval_source": None},
    ),
    (TRL, "{loss_type: [ipo]}", {"method": "ipo"}),
    (
        TRL,
        "{reward_funcs: [r.f], num_iterations: 2, max_steps: 10, importance_sampling_level: sequence}",
        {
            "grpo.loss": "gspo",
            "grpo.epsilon": 0.2,
            "training.train_iters": 5,
            "training.global_batch_size": 1,
        },
    ),
    (
        TRL,
        "{teacher_model_name_or_path: t}",
        {"distill.teacher": "t", "distill.beta": 1, "distill.on_policy": True},
    ),
]


@pytest.mark.parametrize(("base", "more", "want"), CASES)
def test_settings_and_the_tools_defaults_are_carried_over(base, more, want):
    flat, text = converted(base, more)
    assert {key: flat.get(key) for key in want} == want
    assert ("hp-post-train train" in text) == ("method" in flat)
    # Each key is accounted for.
    assert [key for key in yaml.safe_load(more or "{}") if key not in text] == []


@pytest.mark.parametrize(
    ("base", "more", "said"),
    [
        (FACTORY, "{stage: ppo}", 'line 2: stage="ppo": hp has no PPO'),
        (FACTORY, "{use_dora: true, neftune_noise_alpha: 5}", "has 2 errors.*use_dora.*neftune_noise_alpha"),
        (FACTORY, "{learning_rat: 1}", "The nearest is learning_rate"),
        (FACTORY, "{dataset: gone}", "no valid entry gone"),
        (FACTORY, "{dataset: 'plain,odd'}", "one mapping of columns"),
        (FACTORY, "{dataset: tagged}", "does not read 'gpt' as a turn's user"),
        (FACTORY, "{dataset: pictures, freeze_vision_tower: false}", "adapts the language model alone"),
        (FACTORY, "{lora_rank: many}", "line .*lora.rank='many' is impossible"),
        (FACTORY, "{optim: sgd}", "hp has AdamW"),
        (FACTORY, "{output_dir: '${name}'}", "Write the value out"),
        (FACTORY, "{resume_from_checkpoint: saves/checkpoint-5}", "cannot resume"),
        (AXOLOTL, "{adapter: lora}", "has no rank"),
        (AXOLOTL, "{datasets: none}", "valid list"),
        (AXOLOTL, "{datasets: [{path: a, type: input_output}]}", "does not know the type 'input_output'"),
        (AXOLOTL, "{datasets: [{path: a, type: chat_template, roles_to_train: [user]}]}", "roles_to_train"),
        (AXOLOTL, "{plugins: [axolotl.integrations.spectrum.SpectrumPlugin]}", "SpectrumPlugin"),
        (
            AXOLOTL,
            "{datasets: [{path: a, type: {system_prompt: S}}, {path: b, type: alpaca}]}",
            "one system_",
        ),
        (AXOLOTL, "{adapter: lora, lora_r: 4, unfrozen_parameters: [.+norm.+]}", "lora_modules_to_save"),
        (FACTORY, "{lora_target: lm_head}", "needs a linear layer"),
        (TRL, "{load_in_4bit: true}", "4-bit weights do not train"),
        (TRL, "{loss_type: simpo, label_smoothing: 0.2}", "no label smoothing"),
        (TRL, "{teacher_model_name_or_path: t, seq_kd: false}", "lmbda=0.5.*not on a mixture"),
        (TRL, "{dataset_splits: [a]}", "alignment handbook"),
        (TRL, "{loss_type: [sigmoid, hinge]}", "one at a time"),
        (TRL, "{reward_funcs: [r.f], top_k: 20, scale_rewards: batch}", "scale_rewards.*top_k"),
        (TRL, "{truncation_mode: keep_end}", "keeps a long record's start"),
        (TRL, "{beta: 0.1, router_aux_loss_coef: 0.01}", "no load-balancing loss"),
        (TRL, "{use_peft: true, lora_target_modules: [embed_tokens, q_proj]}", "no adapter for embed_tokens"),
        (AXOLOTL, "{datasets: [{path: a, type: chat_template, split_thinking: true}]}", "<think> tags alone"),
        (FACTORY, "{dataset: hub, val_size: 20}", "Give a share"),
        (OPEN_R1, "{reward_funcs: [accuracy, cosine]}", "no reward cosine"),
        (SWIFT, "{dataset: [owner/set]}", "ModelScope"),
    ],
)
def test_what_would_change_the_result_is_refused(base, more, said):
    with pytest.raises(InputError, match=f"(?s){said}"):
        converted(base, more)


@pytest.mark.parametrize(
    ("base", "more", "said"),
    [
        (FACTORY, "{cutoff_len: 99}", "loses its middle"),
        (TRL, "{beta: 0.05, max_prompt_length: 9}", "KTO or ORPO"),
        (TRL, "{reward_funcs: [r.f], num_generations: 4}", "RLOO"),
        (TRL, "", "hp-vlm-sft"),
        (TRL, "{beta: 0.1}", "plain string as it is"),
        (TRL, "{beta: 0.1}", "For a mixture of experts"),
        (TRL, "{dataset_text_field: text}", "set data.columns.text=text"),
        (AXOLOTL, "{tensor_parallel_size: 2, context_parallel_size: 2}", "train hp.yaml --nproc 4"),
        (AXOLOTL, "{adapter: lora, lora_r: 4, load_in_4bit: true}", "only for `adapter: qlora`"),
    ],
)
def test_what_will_differ_gets_a_comment(base, more, said):
    text = converted(base, more)[1]
    assert said in text and "# What will differ:" in text


def test_a_mapped_answer_wins_over_a_column_with_a_more_usual_name(folder):
    row = {"instruction": "U", "input": "E", "output": "O", "response": "R", "history": [["Q", "A"]]}
    (folder / "data/two.json").write_text(json.dumps([row]))
    flat, _ = converted(FACTORY, "dataset: two")
    (record,) = read_records(flat["data.source"], DataConfig(columns=flat["data.columns"]), to_learn=False)
    assert [turn.content for turn in record.messages] == ["Q", "A", "U\nE", "R"]


def said_under(flat):
    """The turns that a converted config makes of each record, and of a pair's rejected side."""
    keys = {
        key: flat[f"data.{key}"] for key in ("columns", "ignore_columns", "system") if f"data.{key}" in flat
    }
    settings = DataConfig(learn_from="pairs" if "method" in flat else "answers", **keys)
    sides = (side for r in read_records(flat["data.source"], settings) for side in (r, r.rejected) if side)
    return [[turn.content for turn in side.messages] for side in sides]


@pytest.mark.parametrize(
    ("more", "kind", "rows", "said"),
    [
        (
            {},
            {"field_instruction": "en", "field_output": "fr", "no_input_format": "In French: {instruction}"},
            [{"en": "cat", "fr": "chat"}],
            [["In French: cat", "chat"]],
        ),
        (
            {},
            {"format": "{instruction} ({input})", "no_input_format": "{instruction}!"},
            [{"instruction": "a", "input": extra, "output": "c"} for extra in ("b", "")],
            [["a (b)", "c"], ["a!", "c"]],
        ),
        (
            {"rl": "dpo"},
            {
                "field_prompt": "q",
                "field_chosen": "up",
                "field_rejected": "down",
                "chosen_format": "So {chosen}.",
            },
            [{"q": "Why?", "up": "yes", "down": "no"}],
            [["Why?", "So yes."], ["Why?", "no"]],
        ),
    ],
)
def test_axolotls_formats_are_learned(more, kind, rows, said, folder):
    (folder / "d.json").write_text(json.dumps(rows))
    assert (
        said_under(converted(AXOLOTL, json.dumps(more | {"datasets": [{"path": "d.json", "type": kind}]}))[0])
        == said
    )


def test_the_named_column_is_learned_beside_a_more_usual_one(folder):
    chats = {
        name: [{"role": role, "content": name} for role in ("user", "assistant")]
        for name in ("messages", "conversations")
    }
    (folder / "d.json").write_text(json.dumps([chats]))
    flat, _ = converted(
        AXOLOTL, "datasets: [{path: d.json, type: chat_template, field_messages: conversations}]"
    )
    assert said_under(flat) == [["conversations"] * 2]


def test_a_column_that_the_tool_does_not_read_is_not_learned():
    assert said_under(converted(FACTORY)[0])[0] == ["I0", "O"]
    assert {turns[0] for turns in said_under(converted(SWIFT)[0])} == {"S"}


def test_a_setting_that_is_switched_off_is_no_error_and_no_secret_is_printed():
    _, text = converted(FACTORY, "{use_dora: false, neftune_noise_alpha: 0, hf_hub_token: hunter2}")
    assert "hf_hub_token" in text and "hunter2" not in text


@pytest.mark.parametrize("offload", ["cpu", "none", None])
def test_deepspeeds_offloading_is_kept_and_a_missing_file_is_no_error(offload, folder):
    if offload:
        (folder / "ds.json").write_text(
            json.dumps({"zero_optimization": {"offload_optimizer": {"device": offload}}})
        )
    flat, text = converted(FACTORY, "deepspeed: ds.json")
    assert flat.get("fsdp_config.cpu_offload", False) == (offload == "cpu")
    assert ("could not be read" in text) == (offload is None)


def test_a_batch_of_packed_rows_is_converted_by_the_tokens_of_the_data(folder):
    transformers.LlamaConfig(vocab_size=512).save_pretrained(folder / "m")
    (tokenizer := tiny_tokenizer()).save_pretrained(folder / "m")
    turns = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "It."}]
    (folder / "c.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 3)
    length = len(tokenizer.apply_chat_template(turns)["input_ids"])
    more = "{datasets: [{path: c.jsonl, type: chat_template}], sample_packing: true, sequence_len: 1000}"
    flat, text = converted(AXOLOTL, more)
    assert flat["training.global_batch_size"] == pytest.approx(1000 / length, abs=1) and "measured" in text


def test_trl_learns_only_the_completion_of_such_a_file(folder):
    (folder / "d.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    assert converted(TRL, "dataset_name: d.jsonl")[0]["data.train_on"] == "assistant"


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"instruction": "a", "output": "b", "text": "c"}, {"text": "text"}),
        ({"prompt": "a", "completion": "b", "text": "c"}, None),
    ],
)
def test_trl_learns_the_text_of_a_record_without_a_prompt(row, columns, folder):
    (folder / "d.jsonl").write_text(json.dumps(row))
    assert converted(TRL, "dataset_name: d.jsonl")[0].get("data.columns") == columns


@pytest.mark.parametrize("tool", ["llama_factory", "axolotl", "trl", "open_r1", "swift"])
def test_the_keys_that_a_table_names_exist(tool):
    table, known = load_table(tool), {key for key, *_ in keys_of(Config)} | {"note", "fact", None}
    rows = table.keys.values()
    named = {row.to for row in rows} | {key for row in rows for keys in row.values.values() for key in keys}
    texts = " ".join([*table.differs, *table.unneeded, *table.refused])
    named |= set(re.findall(rf"\b(?:{'|'.join(Config.model_fields)})\.[a-z_]+", texts)) - {"metrics.jsonl"}
    assert {key.partition(".")[0] for key in named - known} <= {"method", "preference", "distill", "grpo"}


def test_train_on_another_tools_file_gives_the_command_that_converts_it(folder, capsys):
    (folder / "in.yaml").write_text(AXOLOTL)
    assert main(APP, ["train", "in.yaml"]) == 2
    command = re.search("hp-text-sft (init .*) >", capsys.readouterr().err)[1]
    assert main(APP, command.split()) == 0
    assert yaml.safe_load(capsys.readouterr().out)["model"]["name_or_path"] == "m"


@pytest.mark.parametrize(
    "text", ["你是助手。", "Grüß dich 🙂\n# und: geh", "a\x85b\u2028c\u202e", "no", "1.5", "a: b # c"]
)
def test_text_keeps_its_characters(text):
    values, result = converted(FACTORY, yaml.safe_dump({"default_system": text}))
    assert values["data.system"] == text
    assert all(letter in result for letter in text if letter.isalpha())


def test_the_result_is_utf_8_in_any_locale():
    Path("in.yaml").write_text(FACTORY + "default_system: 你好 à toi", encoding="utf-8")
    with Path("hp.yaml").open("w", encoding="cp1252") as file, redirect_stdout(file):
        assert main(APP, ["init", "--from", "in.yaml"]) == 0
    assert read_text(Path("hp.yaml").read_bytes(), "hp.yaml")["data"]["system"] == "你好 à toi"


def turns_of(row):
    Path("row.jsonl").write_text(json.dumps(row))
    (record,) = read_records("row.jsonl")
    return [(turn.role, turn.content) for turn in record.messages]


def test_hp_data_reads_the_columns_that_the_tables_leave_unmapped():
    usual = {role: names.split() for role, names in load_table("trl").lists["usual_columns"].items()}
    for system, user, assistant in product(usual["system"], usual["user"], usual["assistant"]):
        row = {system: "S", user: "U", assistant: "A"}
        assert turns_of(row) == [("system", "S"), ("user", "U"), ("assistant", "A")], row
        for extra in set(usual["extra"]) - {user}:
            assert turns_of(row | {extra: "E"})[1] == ("user", "U\nE"), (row, extra)
    chat = [{"role": "user", "content": "U"}, {"role": "assistant", "content": "A"}]
    for column in usual["messages"]:
        assert turns_of({column: chat}) == [("user", "U"), ("assistant", "A")]


def test_hp_data_reads_the_tags_that_the_tables_accept():
    usual = {meaning: words.split() for meaning, words in load_table("trl").lists["usual_tags"].items()}
    call = json.dumps({"name": "f", "arguments": {}})
    said = {"system": "S", "user": "U", "function": call, "tool": "T", "assistant": "A"}
    for meaning, words in usual.items():
        for word in words:
            tag = {name: others[0] for name, others in usual.items()} | {meaning: word}
            turns = [{tag["role"]: tag[role], tag["content"]: text} for role, text in said.items()]
            assert turns_of({"conversations": turns}) == [
                ("system", "S"),
                ("user", "U"),
                ("assistant", ""),
                ("tool", "T"),
                ("assistant", "A"),
            ], word
