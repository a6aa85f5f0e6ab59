"""What gpu.py runs in processes of their own, so that each has the whole GPU.

gpu_peer.py WORKLOAD FOLDER model                          writes FOLDER/model
gpu_peer.py WORKLOAD FOLDER hp PRECISION                   trains it with hp, and writes FOLDER/run.json
gpu_peer.py WORKLOAD FOLDER PEER SETTING PRECISION         does so with trl, unsloth or plain
"""

import json
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trl_peer import Clock, configured, logged, step_tokens

SETTINGS = ("eager", "compiled", "recomputing")
OUT_OF_MEMORY = 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"

Records = list[dict[str, list[int]]]


@dataclass(frozen=True)
class Workload:
    sizes: tuple[int, ...]
    tied: bool = False
    lora_rank: int = 0
    lr: float = 2e-5
    length: int = 4096
    steps: int = 10
    batch: int = 8
    family: str = "llama"
    more: dict[str, Any] = field(default_factory=dict)  # further keys of the model's config
    nf4: bool = False
    peer_rows: int = 1  # the records that TRL and Unsloth take at a time
    shortest: int | None = None  # of the records, which otherwise all have `length` tokens


def device_peak() -> dict[str, float]:
    """Return the most memory that this process has allocated on the GPU, if it has one, for run.json."""
    return {"peak_gb": torch.cuda.max_memory_allocated() / 2**30} if DEVICE == "cuda" else {}


def train_with_hp(workload: Workload, folder: Path, precision: str) -> None:
    """The clock is read once the device is idle, as the peer's is. A later step must compile nothing."""
    from torch._dynamo.utils import counters

    import hp_trainer

    clock, graphs, steps = Clock(), [], []

    def watch(event: object) -> None:
        if isinstance(event, hp_trainer.StepEnded):
            clock.step_ended()
            graphs.append(counters["stats"]["unique_graphs"])
            steps.append(event.metrics)

    training = {
        "epochs": 1,
        "global_batch_size": workload.batch,
        "precision": precision,
        "callbacks": [watch],
    }
    with tempfile.TemporaryDirectory() as out:
        config = {
            "output_dir": out,
            "model": {
                "name_or_path": str(folder / "model"),
                "quantization": "nf4" if workload.nf4 else "none",
            },
            "data": {
                "source": str(folder / "chats.jsonl"),
                "shuffle": False,
                "max_seq_len": workload.length,
                "eval_fraction": 0,
            },
            "training": training,
            "optimizer": {"lr": workload.lr},
            "lr_scheduler": {"name": "constant"},
            "lora": {"rank": workload.lora_rank},
            "checkpoint": {"export": False},
        }
        hp_trainer.train(config)
    if graphs[-1] > graphs[0]:
        print(f"{graphs[-1] - graphs[0]} graphs were compiled after step 1, which is slower")
    at_peak = sum(step["performance/mfu"] * step["performance/step_time"] for step in steps[1:])
    losses, tokens = ([step[key] for step in steps] for key in ("training/total_loss", "data/step_tokens"))
    clock.write_run(folder, losses, tokens, mfu=at_peak / (clock.ends[-1] - clock.ends[1]), **device_peak())


def write_model(workload: Workload, folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    from hp_testkit.tiny import tiny_tokenizer

    tokenizer, sizes = tiny_tokenizer(), dict(zip(_SIZES.split(), workload.sizes, strict=True))
    sizes |= {"head_dim": sizes["hidden_size"] // sizes["num_attention_heads"]} | workload.more
    settings = {"max_position_embeddings": workload.length, "tie_word_embeddings": workload.tied}
    config = AutoConfig.for_model(workload.family, **sizes, **settings, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def read_records(tokenizer: Any, file: Path) -> Records:
    records = []
    for line in file.read_text().splitlines():
        chat = json.loads(line)["messages"]
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        prompt = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        # The newline after the turn's end is no target.
        records.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:-1] + [-100]})
    return records


def load_model(workload: Workload, folder: Path, setting: str, bf16: bool) -> Any:
    """What is trained is in fp32, as in hp."""
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if bf16 and workload.lora_rank else torch.float32
    # The Hub's kernels would need the network.
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map=DEVICE, use_cache=False, use_kernels=False
    )
    layers = model.model.layers
    if setting == "recomputing":  # The plain loop has no switch of its own.
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if rank := workload.lora_rank:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, config)
    for layer in layers if setting == "compiled" else ():
        layer.compile(dynamic=True)
    return model.train()


def train_with_a_loop(
    model: Any, records: Records, workload: Workload, bf16: bool, clock: Clock
) -> list[float]:
    from hp_text_sft.doctor.plain_loop import train_plainly

    dtype, losses = torch.bfloat16 if bf16 else torch.float32, []
    for loss in train_plainly(model, records, batch=workload.batch, lr=workload.lr, dtype=dtype):
        losses.append(loss)
        clock.step_ended()
    return losses


def load_in_unsloth(workload: Workload, folder: Path, setting: str) -> Any:
    from unsloth import FastLanguageModel

    rank, recomputes = workload.lora_rank, {"use_gradient_checkpointing": setting == "recomputing"}
    how = {"dtype": torch.bfloat16, "load_in_4bit": workload.nf4, "full_finetuning": not rank} | recomputes
    model, _ = FastLanguageModel.from_pretrained(str(folder), max_seq_length=workload.length, **how)
    return (
        FastLanguageModel.get_peft_model(model, r=rank, lora_alpha=2 * rank, **recomputes) if rank else model
    )


def train_with_trl(
    model: Any, records: Records, workload: Workload, clock: Clock, tokenizer: Any, **own: Any
) -> list[float]:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    config = configured(
        SFTConfig,
        "trl",
        gradient_accumulation_steps=workload.batch // own["per_device_train_batch_size"],
        max_steps=workload.steps,
        pad_to_multiple_of=None,
        learning_rate=workload.lr,
        train_sampling_strategy="sequential",
        **own,
    )
    rows, callbacks = Dataset.from_list(records), [clock.callback()]
    trainer = SFTTrainer(
        model=model, args=config, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks
    )
    trainer.train()
    return logged(trainer)


def train(workload: Workload, folder: Path, peer: str, setting: str, precision: str) -> None:
    os.chdir(folder)  # Peers write into the working folder.
    bf16 = precision == "bf16"
    own = {"per_device_train_batch_size": workload.peer_rows, "bf16": bf16, "max_length": None}
    own |= {"gradient_checkpointing": setting == "recomputing"}
    if peer == "unsloth":  # It must be imported before transformers.
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
        model = load_in_unsloth(workload, folder / "model", setting)
        own |= {
            "max_length": workload.length,
            "optim": "adamw_torch_fused",
            "weight_decay": 0.0,
            "warmup_steps": 0,
        }
    else:
        model = load_model(workload, folder / "model", setting, bf16)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    records, clock = read_records(tokenizer, folder / "chats.jsonl"), Clock()
    if peer == "plain":
        losses = train_with_a_loop(model, records, workload, bf16, clock)
    else:
        losses = train_with_trl(model, records, workload, clock, tokenizer, **own)
    clock.write_run(folder, losses, step_tokens(records, workload.batch), **device_peak())


def main(workload: str, folder: str, task: str, *how: str) -> None:
    job = Workload(**json.loads(workload))
    try:
        if task == "model":
            write_model(job, Path(folder, "model"))
        elif task == "hp":
            train_with_hp(job, Path(folder), *how)
        else:
            train(job, Path(folder), task, *how)
    except torch.OutOfMemoryError as error:
        print(error, file=sys.stderr)
        sys.exit(OUT_OF_MEMORY)


if __name__ == "__main__":
    main(*sys.argv[1:])
