"""A few generated answers at each evaluation. They come from an export, which serves every layout."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.utils import logging

from hp_data import Sample
from hp_mesh import MeshContext
from hp_models import auto_class
from hp_trainer.job import Job
from hp_trainer.run_folder import write_atomically

_MOST_TOKENS = 64


def answer_some(job: Job, step: int, write_model: Callable[[Path], None], mesh: MeshContext) -> None:
    scratch = job.folder.path / ".answering"
    write_model(scratch)
    mesh.on_first_rank(lambda: _answer(job, step, scratch))


def _answer(job: Job, step: int, scratch: Path) -> None:
    source, dataset, file = job.inputs.source, job.inputs.dataset, job.folder.path / "answers.json"
    logging.disable_progress_bar()
    try:
        # On the host, since the device is full.
        model = auto_class(source.config).from_pretrained(
            scratch, dtype=torch.float32, trust_remote_code=source.trust_remote_code
        )
        records = dataset.eval_records[: job.config.monitor.eval_answers]
        new: list[dict[str, Any]] = [
            {"format_version": 1, "step": step} | _exchange(job, model, dataset.eval_corpus.samples([r])[-1])
            for r in records
        ]
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    old = json.loads(file.read_text(encoding="utf-8")) if file.exists() else []
    write_atomically(
        file, json.dumps([entry for entry in old if entry["step"] < step] + new, indent=1) + "\n"
    )
    for entry in new:
        print(f"step {step}  ...{entry['prompt'][-60:]!a} -> {entry['answer']!a}", flush=True)


def _exchange(job: Job, model: Any, sample: Sample) -> dict[str, str]:
    """The prompt is all before the last answer, or half of a plain text."""
    targets, media, decode = np.flatnonzero(sample.weights), job.inputs.media, job.inputs.tokenizer.decode
    start = int(targets[np.diff(targets, prepend=-1) > 1][-1])
    start = max(len(sample) // 2, 1) if start == 1 and not sample.media else start
    ids = torch.from_numpy(sample.input_ids[:start]).long()
    arguments = media.model_inputs(ids, sample.media) if media else {"input_ids": ids[None]}
    room = min(_MOST_TOKENS, (job.stage.family.max_positions or start + _MOST_TOKENS) - start)
    tokens = model.generate(
        **arguments,
        attention_mask=torch.ones_like(ids)[None],
        max_new_tokens=room,
        do_sample=False,
        pad_token_id=0,
    )
    parts = {
        "prompt": ids,
        "reference": sample.input_ids[start : targets[-1] + 1],
        "answer": tokens[0, start:],
    }
    return {name: str(decode(part.tolist(), skip_special_tokens=True)) for name, part in parts.items()}
