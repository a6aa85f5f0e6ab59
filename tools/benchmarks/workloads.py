"""The jobs on which hp and its peers are compared."""

import json
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jobs import fetched, python
from trl_peer import BATCH, STEPS
from words import sentences, turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE, MOE_LAYERS = "ibm-granite/granite-3.1-1b-a400m-instruct", 3
QWEN3_5 = {
    **{"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 248_320},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


@dataclass(frozen=True)
class Workload:
    model: str
    data: Path
    settings: Mapping[str, object] = field(default_factory=dict)  # hp's keys that define the job
    peer_data: Path | None = None  # None: the same file
    batch: int = BATCH
    ranks: int = 1
    module: str = "hp_text_sft"


def _written(records: Iterable[Any] | Path, folder: str, count: int, name: str = "records.json") -> Path:
    """Write the first `count` records, which may be those of a JSON file."""
    records = json.loads(records.read_text(encoding="utf-8")) if isinstance(records, Path) else list(records)
    if len(records) < count:
        raise SystemExit(f"the workload needs {count} records")
    Path(folder, name).write_text(json.dumps(records[:count]), encoding="utf-8")
    return Path(folder, name)


def write_alpaca(file: Path | None, folder: str) -> Path:
    """Without a file, lengths like Alpaca's: a short request, and an answer of a few words to a page."""
    rng = random.Random(0)
    made_up = (
        {
            "instruction": sentences(rng, rng.randint(6, 30)),
            "output": sentences(rng, int(380 * rng.random() ** 2) + 3),
        }
        for _ in range(STEPS * BATCH)
    )
    return _written(file or made_up, folder, STEPS * BATCH)


def with_our_tokens(job: Workload, folder: str) -> Workload:
    """Where TRL would render or mask the records otherwise."""
    keys = (f"{key}={value}" for key, value in job.settings.items())
    shown = python(
        "-m", job.module, "data", "--model", job.model, "--data", job.data, "--json", "--show", 10_000, *keys
    )
    rows = [
        {
            "input_ids": s["input_ids"],
            "labels": [t if w else -100 for t, w in zip(s["input_ids"], s["weights"], strict=True)],
        }
        for s in json.loads(shown)["samples"]
    ]
    return replace(job, peer_data=_written(rows, folder, STEPS * job.batch, "tokens.json"))


def _full(model: str, file: Path | None, folder: str) -> Workload:
    return Workload(fetched(model), write_alpaca(file, folder))


def _chats(model: str, file: Path | None, folder: str) -> Workload:
    rng, batch = random.Random(0), 4
    exchange = (("user", 10, 50), ("assistant", 10, 200))
    made_up = ({"messages": turns(rng, exchange * rng.randint(2, 6))} for _ in range(STEPS * batch))
    data, settings = _written(file or made_up, folder, STEPS * batch), {"data.tool_format": "hermes"}
    return with_our_tokens(Workload(fetched(model), data, settings, batch=batch), folder)


def _moe(_: str, file: Path | None, folder: str) -> Workload:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source, cut = fetched(MOE), str(Path(folder, "moe"))
    AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=MOE_LAYERS).save_pretrained(cut)
    AutoTokenizer.from_pretrained(source).save_pretrained(cut)
    return with_our_tokens(Workload(cut, write_alpaca(file, folder)), folder)


def random_qwen3_5(model: str, folder: str) -> str:
    """Random weights of Qwen3.5-0.8B's widths and vocabulary in four layers, with this model's tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer, made = AutoTokenizer.from_pretrained(fetched(model)), str(Path(folder, "qwen3_5"))
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("eos", "pad")}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", **QWEN3_5, **ids)
    AutoModelForCausalLM.from_config(config).save_pretrained(made)
    tokenizer.save_pretrained(made)
    return made


def _prefix(model: str, _: Path | None, folder: str) -> Workload:
    """A system prompt of 600 tokens, a question of a line and an answer of two."""
    from transformers import AutoTokenizer

    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(model := fetched(model))
    system = {"role": "system", "content": tokenizer.decode(tokenizer.encode(sentences(rng, 700))[:600])}
    exchange = (("user", 8, 20), ("assistant", 15, 45))
    records = [{"messages": [system, *turns(rng, exchange)]} for _ in range(STEPS * BATCH)]
    return with_our_tokens(Workload(model, _written(records, folder, STEPS * BATCH)), folder)


# From a model, a data file if one is given, and a folder to write in.
WORKLOADS: dict[str, Callable[[str, Path | None, str], Workload]] = {
    "full": _full,
    "lora": lambda *given: replace(_full(*given), settings={"lora.rank": 16}),
    "qlora": lambda *given: replace(_full(*given), settings={"lora.rank": 16, "model.quantization": "nf4"}),
    "fsdp": lambda *given: replace(_full(*given), ranks=2),
    "chats": _chats,
    "moe": _moe,
    "prefix": _prefix,
    "hybrid": lambda model, file, folder: _full(random_qwen3_5(model, folder), file, folder),
    "hybrid-prefix": lambda model, file, folder: _prefix(random_qwen3_5(model, folder), file, folder),
}
