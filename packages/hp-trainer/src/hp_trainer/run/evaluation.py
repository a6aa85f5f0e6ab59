"""Evaluation during a run: the algorithm's metrics, and a few generated answers."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hp_data import Sample
from hp_models import Family, OutputFolder, auto_class
from hp_profiler import section
from hp_trainer.algorithms.base import Algorithm
from hp_trainer.checkpoint.durable import draft_of, write_atomically
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData
from hp_trainer.data.loader import DataLoader, Records
from hp_trainer.data.schedule import Step, is_due
from hp_trainer.runtime.process import no_progress_bars
from hp_trainer.runtime.signals import Stopper
from hp_trainer.runtime.watchdog import Watchdog
from hp_trainer.telemetry.metrics import named_metrics
from hp_trainer.trainer.model.preprocessor import Preprocessor
from hp_trainer.trainer.storage import Storage
from hp_trainer.trainer.trainer import Trainer

_MOST_ANSWER_TOKENS = 64


@dataclass(frozen=True)
class Evaluator:
    """It evaluates when the config says so. Without evaluation data, it returns no metrics."""

    config: Config
    data: TrainingData
    folder: Path
    trainer: Trainer
    algorithm: Algorithm
    storage: Storage
    stopper: Stopper
    watchdog: Watchdog

    def after(self, step: Step) -> dict[str, float]:
        """Evaluate if it is due after this step."""
        training = self.config.training
        at_epoch = step.ends_epoch is not None and is_due(step.ends_epoch, training.eval_epochs)
        return (
            self.evaluate(step.number)
            if step.last or at_epoch or is_due(step.number, training.eval_steps)
            else {}
        )

    def evaluate(self, step: int) -> dict[str, float]:
        dataset = self.data.dataset
        if not len(dataset.eval_records):
            return {}
        with section("evaluation"), self.stopper.evaluating():
            output = self.algorithm.evaluate(self.trainer, self._batches())
            if self.config.monitor.eval_answers:
                # Generation starts from an export, which serves every layout.
                self.watchdog.beat(writing=True)
                scratch = draft_of(self.folder / "answers")
                self.storage.write_model(scratch, partial(OutputFolder, assumed=()))
                self.storage.ranks.on_first_rank(lambda: self._write_answers(step, scratch))
        return named_metrics("eval", "loss", output, dataset.eval_corpus.names)

    def _batches(self) -> Iterator[Records]:
        for records in DataLoader(self.data.dataset).evaluation(self.config.training):
            self.watchdog.beat()
            yield records

    def _write_answers(self, step: int, export: Path) -> None:
        preprocessor, dataset, file = self.data.preprocessor, self.data.dataset, self.folder / "answers.json"
        source, new = preprocessor.source, list[dict[str, Any]]()
        try:
            with no_progress_bars():  # The model stays on the host, since the device is full.
                model = auto_class(source.config).from_pretrained(
                    export, dtype=torch.float32, trust_remote_code=source.trust_remote_code
                )
            for record in dataset.eval_records[: self.config.monitor.eval_answers]:
                sample = dataset.eval_corpus.samples([record])[-1]
                new.append({"format_version": 1, "step": step} | _answer(model, preprocessor, sample))
        finally:
            shutil.rmtree(export, ignore_errors=True)
        old = json.loads(file.read_bytes() or "[]") if file.exists() else []
        write_atomically(
            file, json.dumps([entry for entry in old if entry["step"] < step] + new, indent=1) + "\n"
        )
        for entry in new:
            print(f"step {step}  ...{entry['prompt'][-60:]!a} -> {entry['answer']!a}", flush=True)


def _answer(model: Any, preprocessor: Preprocessor, sample: Sample) -> dict[str, str]:
    """Answer a sample's prompt, which is all before its last answer, or the first half of a plain text."""
    targets, media, family = np.flatnonzero(sample.weights), preprocessor.media, Family.of(model.config)
    start = int(targets[np.diff(targets, prepend=-1) > 1][-1])
    start = max(len(sample) // 2, 1) if start == 1 and not sample.media else start
    ids, room = torch.from_numpy(sample.input_ids[:start]).long(), _MOST_ANSWER_TOKENS
    if family.max_positions and not family.extrapolates:
        room = min(room, family.max_positions - start)
    tokens = model.generate(
        **media.model_inputs(ids, sample.media) if media else {"input_ids": ids[None]},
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
    decode = preprocessor.tokenizer.decode
    return {name: str(decode(part.tolist(), skip_special_tokens=True)) for name, part in parts.items()}
