"""One LoRA job, timed in hp and in a plain loop of transformers and peft."""

import json
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as tf

import hp_trainer
from hp_mesh import Device, choose_device
from hp_text_sft.doctor.plain_loop import Record, train_plainly
from hp_text_sft.doctor.samples import write_model, write_records

RANK, _RATE, _BATCH, _STEPS, _LOSS_TOLERANCE = 16, 2e-4, 8, 6, 0.03
_SMALL, _LARGE = (256, 2, 256), (1024, 8, 2048)  # the width, the layers and the records' length
Timeline = list[tuple[float, float]]  # each step's end and loss


def write_job(folder: Path, device: Device) -> tuple[Path, Path]:
    """Return a model and records that keep the device busy for some seconds."""
    width, layers, length = _SMALL if device.traits.is_host else _LARGE
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": width // 64, "head_dim": 64, "vocab_size": 16 * width + 3}
    model = write_model(folder, "llama", **sizes, initializer_range=0.02, max_position_embeddings=2 * length)
    return model, write_records(folder, _BATCH * _STEPS, length)


def compare(folder: Path) -> str:
    model, data = write_job(folder, device := choose_device())
    ours, (theirs, tokens) = _in_hp(model, data, device), _plainly(model, data, device)
    losses = ([loss for _, loss in one] for one in (ours, theirs))
    torch.testing.assert_close(*losses, rtol=_LOSS_TOLERANCE, atol=0)
    own, plain = (tokens / (one[-1][0] - one[0][0]) for one in (ours, theirs))
    return f"{own:,.0f} tokens/s, {own / plain:.2f} times as fast as a plain loop of transformers and peft"


def _idle_at(device: Device) -> float:
    torch.ones((), device=device.torch).item()
    return time.perf_counter()


def _in_hp(model: Path, data: Path, device: Device) -> Timeline:
    steps: Timeline = []

    def watch(event: object) -> None:
        if isinstance(event, hp_trainer.StepEnded):
            steps.append((_idle_at(device), event.metrics["training/total_loss"]))
            torch.compiler.set_stance("fail_on_recompile")  # The first step must have compiled everything.

    with torch.compiler.set_stance("default"):
        hp_trainer.train(
            {
                "output_dir": str(model.with_name("run")),
                "model": {"name_or_path": str(model)},
                "data": {"source": str(data), "shuffle": False, "max_seq_len": 4096, "eval_fraction": 0},
                "training": {"global_batch_size": _BATCH, "train_iters": _STEPS, "callbacks": [watch]},
                "optimizer": {"lr": _RATE},
                "lr_scheduler": {"name": "constant"},
                "lora": {"rank": RANK},
                "checkpoint": {"export": False},
            }
        )
    return steps


def _plainly(folder: Path, data: Path, device: Device) -> tuple[Timeline, int]:
    """Also return the tokens after the first step."""
    # The Hub's kernels would need the network.
    base: Any = tf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=device.fast_dtype, use_cache=False, use_kernels=False
    )
    lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(base.to(device.torch), lora).train()
    records = _encoded(tf.AutoTokenizer.from_pretrained(folder), data)
    losses = train_plainly(model, records, batch=_BATCH, lr=_RATE, dtype=device.fast_dtype)
    return [(_idle_at(device), loss) for loss in losses], sum(len(one["labels"]) for one in records[_BATCH:])


def _encoded(tokenizer: Any, data: Path) -> list[Record]:
    found: list[Record] = []
    for record in map(json.loads, data.read_text().splitlines()):
        chat = [
            {"role": role, "content": text}
            for role, text in zip(("user", "assistant"), record.values(), strict=True)
        ]
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        targets = len(record["output"]) + 1  # Its letters, and the turn's end.
        found.append({"input_ids": ids, "labels": [-100] * (len(ids) - targets) + ids[-targets:]})
    return found
