"""Random models and records for the checks, which need no network."""

import importlib
import json
import random
import string
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers import pre_tokenizers

_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MARKS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_MARKS |= {name: f"<|{name}|>" for name in ("vision_start", "vision_end")}
# The vocabulary is odd, and large enough for the fused head.
_SIZES = {"vocab_size": 4099, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_WINDOW: dict[str, Any] = {"sliding_window": 8}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "mistral": _WINDOW,
    "gemma3_text": _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "rms_norm_eps": 1e-2}
    | {f"linear_{name}_head_dim": 16 for name in ("key", "value")}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "qwen2_5_vl_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [4, 2, 2]}
    },
}


def _tokenizer() -> Any:
    """A token is a byte."""
    letters = ["<|endoftext|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer: Any = tf.Qwen2Tokenizer(
        vocab={letter: at for at, letter in enumerate(letters)},
        merges=[],
        eos_token="<|im_end|>",
        extra_special_tokens={f"{name}_token": mark for name, mark in _MARKS.items()},
        chat_template=_TURNS,
    )
    tokenizer.add_tokens("<|im_start|>", special_tokens=True)
    return tokenizer


def _config(family: str, **changes: Any) -> tf.PreTrainedConfig:
    ends = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    return tf.AutoConfig.for_model(family, **_SIZES | ends | _FAMILIES.get(family, {}) | changes)


def _save(maker: Any, config: tf.PreTrainedConfig, reader: Any, folder: Path) -> Path:
    torch.manual_seed(0)
    maker.from_config(config).save_pretrained(folder / "model")
    reader.save_pretrained(folder / "model")
    return folder / "model"


def write_model(folder: Path, family: str, **changes: Any) -> Path:
    # Tiny models' weights must be large, or a wrong window or scale would change nothing.
    config = _config(family, **{"initializer_range": 0.1} | changes)
    return _save(tf.AutoModelForCausalLM, config, _tokenizer(), folder)


def write_vision_model(folder: Path) -> Path:
    tokenizer, sizes = _tokenizer(), {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = tf.AutoConfig.for_model(
        "qwen2_5_vl",
        text_config=_config("qwen2_5_vl_text", initializer_range=0.1).to_dict(),
        vision_config=tower | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in _MARKS.items()},
    )
    library: Any = tf
    readers = library.Qwen2VLImageProcessor(**sizes), tokenizer, library.Qwen2VLVideoProcessor(**sizes)
    return _save(
        tf.AutoModelForImageTextToText, config, library.Qwen2_5_VLProcessor(*readers, _TURNS), folder
    )


def write_records(
    folder: Path,
    count: int = 24,
    length: int = 60,
    answers: tuple[str, ...] = ("output",),
    images: bool = False,
) -> Path:
    """Records have half to all of `length` letters, and an eighth of them is the question."""
    rng, lines = random.Random(0), []
    for number in range(count):
        size = rng.randint(length // 2, length)
        sizes = {"instruction": size // 8} | dict.fromkeys(answers, size - size // 8)
        record: dict[str, Any] = {
            k: "".join(rng.choices(string.ascii_letters, k=n)) for k, n in sizes.items()
        }
        if images and number % 2:
            shape = 16 + number, 40 - number
            picture = importlib.import_module("PIL.Image").frombytes("RGB", shape, rng.randbytes(3 << 10))
            picture.save(folder / f"{number}.png")
            record |= {"instruction": f"<image>{record['instruction']}", "images": [f"{number}.png"]}
        lines.append(json.dumps(record) + "\n")
    (file := folder / "records.jsonl").write_text("".join(lines))
    return file
