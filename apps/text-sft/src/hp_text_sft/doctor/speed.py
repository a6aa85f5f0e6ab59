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
                "data": {"source": str(data), "shuffle": False, "max_seq_len": 4096},
                "training": {"global_batch_size": _BATCH, "train_iters": _STEPS, "callbacks": [watch]},
                "optimizer": {"lr": _RATE},
                "lr_scheduler": {"name": "constant"},
                "lora": {"rank": RANK},
                "checkpoint": {"export": False},
            }
        )
    return steps


def _plainly(folder: Path, data: Path, device: Device) -> tuple[Timeline, int]:
    """One record at a time needs no padding. Also return the tokens after the first step."""
    dtype, kind = torch.bfloat16 if device.fast_bf16 else device.traits.without_bf16, device.torch.type
    # The Hub's kernels would need the network.
    base: Any = tf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, use_cache=False, use_kernels=False
    )
    lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(base.to(device.torch), lora).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, _RATE, weight_decay=0, fused=device.traits.fused_optimizer)
    scaler = torch.GradScaler(kind, 1024, enabled=dtype == torch.float16)
    records, steps = _encoded(tf.AutoTokenizer.from_pretrained(folder), data, device), Timeline()
    for at in range(0, len(records), _BATCH):
        targets, losses = sum(count for _, _, count in records[at : at + _BATCH]), []
        for ids, labels, _ in records[at : at + _BATCH]:
            with torch.autocast(kind, dtype, enabled=dtype != torch.float32):
                loss = model(input_ids=ids, labels=labels, num_items_in_batch=targets).loss
            scaler.scale(loss).backward()
            losses.append(loss.detach())
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        steps.append((_idle_at(device), float(sum(losses))))
    return steps, sum(ids.numel() for ids, _, _ in records[_BATCH:])


def _encoded(tokenizer: Any, data: Path, device: Device) -> list[tuple[torch.Tensor, torch.Tensor, int]]:
    found = []
    for record in map(json.loads, data.read_text().splitlines()):
        chat = [
            {"role": role, "content": text}
            for role, text in zip(("user", "assistant"), record.values(), strict=True)
        ]
        ids = tokenizer.apply_chat_template(chat, return_dict=False, return_tensors="pt").to(device.torch)
        labels, targets = ids.clone(), len(record["output"]) + 1  # Its letters, and the turn's end.
        labels[:, :-targets] = -100
        found.append((ids, labels, targets))
    return found
