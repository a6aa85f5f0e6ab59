"""`monitor.eval_answers`: a few short answers at each evaluation, to records of any kind."""

import json
from functools import partial

import numpy as np
import torch

from hp_base import write_atomically
from hp_data import MediaReader, Sample
from hp_mesh import HostGroup
from hp_sampling import Prompt
from hp_trainer.data.dataset import TrainingData
from hp_trainer.folder.files import RunFolder
from hp_trainer.trainer.sampling import Sampling

_MOST_TOKENS = 64


def write_sample_answers(
    sampling: Sampling, data: TrainingData, count: int, step: int, folder: RunFolder, ranks: HostGroup
) -> None:
    """Answer the first evaluation records, and add that to answers.json. Every rank calls this."""
    dataset, file, decode = data.dataset, folder.path / "answers.json", data.preprocessor.tokenizer.decode
    ends = dataset.end_tokens
    own = -1 if dataset.config.learn_from == "answers" else 0  # of a pair, the chosen one
    samples = (dataset.eval_corpus.samples([record])[own] for record in dataset.eval_records[:count])
    split = [_split(sample, data.preprocessor.media) for sample in samples]
    completions = sampling.sample(
        [prompt for prompt, _ in split], data.prompt_format.stop_token_ids, 1, _MOST_TOKENS, 0, 1, 0
    )

    def write() -> None:
        entries = (
            [e for e in json.loads(file.read_bytes() or "[]") if e["step"] < step] if file.exists() else []
        )
        for (_, reference), (found,) in zip(split, completions, strict=True):
            texts = {
                "prompt": decode(found.prompt_ids, skip_special_tokens=True),
                "reference": decode([token for token in reference if token not in ends]),
                "answer": found.text,
            }
            entries.append({"format_version": 1, "step": step, **texts, "finish_reason": found.finish_reason})
            mark = " [cut off]" if found.finish_reason == "length" else ""
            print(f"step {step}  ...{texts['prompt'][-60:]!a} -> {texts['answer']!a}{mark}", flush=True)
        write_atomically(file, json.dumps(entries, indent=1) + "\n", folder.data_mode)

    ranks.on_first_rank(write)


def _split(sample: Sample, media: MediaReader | None) -> tuple[Prompt, list[int]]:
    """Return all before a sample's last answer, or the first half of a plain text, and what follows."""
    targets, start = np.flatnonzero(sample.weights), sample.last_answer_start
    start = max(len(sample) // 2, 1) if start == 1 and not sample.media else start
    ids = sample.input_ids[:start].tolist()
    inputs = partial(media.model_inputs, torch.tensor(ids), sample.media) if media and sample.media else None
    return Prompt(ids, inputs), sample.input_ids[start : targets.max(initial=0) + 1].tolist()
