"""The Trainer: a model that can be stepped, in any parallel layout."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_base import InputError, TrainingError, digest, ran_out_of_memory
from hp_data import RecordEncoder, Sample
from hp_eval import Episode, Player, PromptFormat, PromptLike, Question
from hp_mesh import reusing_freed_memory
from hp_sampling import Completion, Prompt, Request
from hp_trainer.app import TEXT_SFT, App
from hp_trainer.config.reading import ConfigLike
from hp_trainer.errors import explaining_out_of_memory
from hp_trainer.events import StepOutput, UpdateOutput
from hp_trainer.runtime.process import exact_arithmetic, quiet_libraries
from hp_trainer.trainer import checks
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.endpoint import check_server
from hp_trainer.trainer.engine import without_dropout
from hp_trainer.trainer.loss_scale import OVERFLOWS
from hp_trainer.trainer.losses import (
    GroupLoss,
    Loss,
    cross_entropy,
    custom_loss,
    grouped_loss,
    mean_cross_entropy,
    try_out,
)
from hp_trainer.trainer.masters import pretrained
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.reference import Reference
from hp_trainer.trainer.remote_sampling import RemoteSampling
from hp_trainer.trainer.sampling import LocalSampling, Sampling
from hp_trainer.trainer.setup import Setup, set_up
from hp_trainer.trainer.storage import EncodedSample, Storage
from hp_trainer.trainer.teacher import Distillation, TeacherModel

T = TypeVar("T")


class Trainer:
    """A model with its optimizer, for a loop of your own.

    `config` is that of `train`, which needs no `data.source` or `output_dir` here. `app` brings its media
    reader, engine and config sections. Under torchrun, every rank makes the same calls with the same
    arguments, and gets the same results. A bad call raises InputError on every rank, and changes nothing.
    """

    def __init__(self, config: ConfigLike | Setup, *, app: App | None = None) -> None:
        with quiet_libraries(), explaining_out_of_memory(), _plain_autograd("cpu"):
            # hp's commands have checked their config against its data, and hand in the result.
            self._setup = setup = config if isinstance(config, Setup) else set_up(config, app or TEXT_SFT)
            spec, initial = setup.spec, setup.initial or pretrained(setup.spec, setup.loader)
            if spec.config.generation.endpoint:
                longest = spec.longest if setup.supervisor and setup.profile.completions else 0
                setup.mesh.on_first_rank(lambda: check_server(spec.config, longest))
            self.module = TrainModule(spec, setup.mesh, initial, setup.start, setup.supervisor)
            self.module.keep_tower_results(auto=0)
            self.storage, self.reference = Storage(self.module, setup), Reference(self.module)
            self._teacher = spec.frozen.teacher and TeacherModel(spec.frozen.teacher, self.module)
        self._encoder = RecordEncoder(setup.preprocessor.tokenizer, setup.preprocessor.settings)
        self._ranks_agree = setup.edits is not None
        self.remote: RemoteSampling | None = None  # with `generation.endpoint`
        if spec.config.generation.endpoint:
            self.remote = RemoteSampling(self.module, self._prompt_format.tokenizer, self.storage.ranks)
            if not setup.supervisor:  # A run does that itself.
                weakref.finalize(self, self.remote.adapters.close)
        for note in setup.notes if setup.mesh.rank == 0 and setup is not config else ():
            warnings.warn(note, stacklevel=2)

    @property
    def max_seq_len(self) -> int:
        """The most tokens that a sample may have."""
        setup, family = self._setup, self.module.model.family
        sampled = setup.spec.config.generation.max_new_tokens if setup.profile.completions else 0
        return min(
            setup.preprocessor.settings.max_seq_len + sampled,
            (None if family.extrapolates else family.max_positions) or 2**31,
        )

    @property
    def vocab_size(self) -> int:
        """The number of token ids that the model embeds, and with a teacher that both models do."""
        others = (other.model for other in self.module.spec.frozen)
        return min(model.family.vocab_size for model in (self.module.model, *others))

    def encode(self, records: Iterable[Mapping[str, Any]]) -> list[Sample]:
        """Return the records' samples as one flat list, in order. `Sample.record` is a record's index.

        A record has any shape that a file's may have, or is `{prompt_ids, completion_ids}`.
        """
        encoded = self._encoder.encode(records)
        about = replace(encoded, samples=[])
        return [EncodedSample(**vars(sample), encoded=about) for sample in encoded.samples]

    def pack(self, samples: Sequence[Sample], group_size: int = 1) -> Sequence[Sample]:
        """Return the samples, checked and packed for this Trainer, which saves later calls that work.

        This needs neither the weights nor the other ranks, so a thread may do it a step ahead. `group_size`
        is that of the GroupLoss which is to follow.
        """
        module = self.module
        if isinstance(samples, GlobalBatch) and samples.suits(module.packing, group_size):
            return samples
        samples = checks.check_samples(samples, module.model.family.vocab_size, self.max_seq_len, group_size)
        return module.pack(samples, group_size)

    def forward_backward(
        self, samples: Sequence[Sample], loss: Loss | Distillation | None = None, temperature: float = 1.0
    ) -> StepOutput:
        """Add the gradient of a loss to those of the calls since the last update.

        The default loss is the samples' weighted mean cross-entropy, with the config's `loss` terms.
        `loss(logprobs, samples)` gets what `logprobs` would return, differentiable, and returns a scalar,
        or a scalar and a dict of metrics. It runs without dropout, and costs one more forward pass unless it
        is a GroupLoss. With a Distillation, the metrics are `divergence` and `lm_loss`.
        """
        model = self.module.model
        with self._computing():
            batch = self._checked_batch("forward_backward", samples, temperature, loss=loss)
            with model.loss_mode(temperature=float(temperature), plain=loss is not None):
                output = self._run_loss(
                    batch, loss, samples if isinstance(samples, list | tuple) else batch.samples
                )
        self.storage.note_learned(batch.samples)
        return output

    def _run_loss(
        self, batch: GlobalBatch, loss: Loss | Distillation | None, given: Sequence[Sample]
    ) -> StepOutput:
        module = self.module
        if loss is None:
            return cross_entropy(module, batch)
        if isinstance(loss, Distillation):
            done = module.forward_backward(self._taught(batch, loss))
            return loss.output(done.source_sums, batch.source_weights, done.terms["divergence"])
        with without_dropout(module.model):
            # An app's own engine knows nothing of tasks for the head.
            if not isinstance(loss, GroupLoss) or module.spec.app.engine:
                return custom_loss(module, batch, loss, given)
            if not self._ranks_agree:
                try_out(loss, batch, module.mesh)
            return grouped_loss(module, batch, loss)

    def add_zero_gradient(self) -> None:
        """Let `optimizer_step` follow though nothing was learned, so that momentum and decay go on."""
        self._checked("add_zero_gradient", lambda: None)
        with self._computing(), self.module.model.loss_mode(plain=True):
            self.module.forward_backward(self.module.pack([]).reweighted(torch.zeros(0)))

    def logprobs(
        self, samples: Sequence[Sample], reference: bool = False, temperature: float = 1.0
    ) -> list[Tensor]:
        """Return the log-probabilities of each sample's targets, as a 1-D fp32 tensor on the host.

        With `reference`, they are those under the weights that this Trainer began with, or under the
        reference model that an app's config names.
        """
        module = self.module
        with self._computing():
            batch = self._checked_batch("logprobs", samples, temperature, reference=bool(reference))
            if reference:
                return self.reference.logprobs(batch, float(temperature))
            with module.model.loss_mode(temperature=float(temperature)):
                return module.logprobs_by_sample(batch)

    def sample(
        self,
        prompts: Sequence[PromptLike],
        n: int = 1,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int = 0,
        stop: str | Sequence[str] | None = None,
    ) -> list[list[Completion]]:
        """Return `n` completions of each prompt, from the current weights. Temperature 0 is greedy.

        A prompt is a user's message, a list of turns, a list of token ids, or a record of any shape, whose
        last answer is left out, or a whole Sample with its media. The random numbers depend on `seed`, the
        step, the prompt, the completion and the position, and never on the batch or the rank. An answer also
        ends before any string of `stop`.
        """
        options = (n, max_new_tokens, temperature, top_p, seed, stop)

        def describe(encoded: list[Prompt]) -> dict[str, Any]:
            return {"prompts": digest([one.token_ids for one in encoded]), "options": repr(options)}

        with self._computing(samples=True):
            encoded = self._checked("sample", lambda: self._prompt_format.encode_all(prompts), describe)
            self.module.spec.sampling_room.check("sample")
            return self._sampling.sample(encoded, self._stop_token_ids, *options, keep=True)

    def play(self, player: Player, questions: Sequence[Question], like: Request) -> list[list[Episode]]:
        """Return `like.n` episodes for each question, sampled from the current weights as `like` says."""
        with self._computing(samples=True):
            self.module.spec.sampling_room.check("play")
            return self._sampling.play(player, questions, self._stop_token_ids, like)

    @property
    def _stop_token_ids(self) -> set[int]:
        return {*self._prompt_format.stop_token_ids, *self.storage.end_tokens}

    @cached_property
    def _sampling(self) -> Sampling:
        tokenizer, is_trained_on = self._prompt_format.tokenizer, self._setup.profile.completions > 0
        return self.remote or LocalSampling(
            self.module, tokenizer, self.storage.ranks, trained_on=is_trained_on
        )

    @cached_property
    def _prompt_format(self) -> PromptFormat:
        return self._setup.preprocessor.prompt_format(self._setup.edits)

    def evaluate(self, batches: Iterable[Sequence[Sample]], loss: Distillation | None = None) -> StepOutput:
        """Return the weighted mean cross-entropy, or `loss`, over lists of samples, without gradients."""
        module, mesh = self.module, self.module.mesh
        sums, weights = torch.zeros(0, device=mesh.device), torch.zeros(0, dtype=torch.float64)
        divergence = torch.zeros((), device=mesh.device)
        with self._computing():
            for samples in batches:
                batch = self._checked_batch("evaluate", samples, 1.0, loss)
                found = module.engine.evaluate((self._taught(batch, loss) if loss else batch).micro_batches)
                sums = _padded_sum(sums, batch.source_sums(found.per_row, mesh.device))
                divergence += found.terms.get("divergence", 0)
                weights = _padded_sum(weights, batch.source_weights)
            self._checked("evaluate after its last batch", lambda: None)
            if not len(weights):
                raise InputError("evaluate got no samples.\nPass a list of lists of samples.")
            sums, divergence = mesh.sum({"losses": sums, "divergence": divergence}).values()
            if loss:
                return loss.output(sums, weights, float(divergence / weights.sum()))
            return replace(mean_cross_entropy(sums, weights, {}), metrics={})

    def _taught(self, batch: GlobalBatch, loss: Distillation) -> GlobalBatch:
        if not self._teacher or self.module.spec.app.engine:
            raise InputError(
                "a Distillation needs a teacher, and hp's own engine.\n"
                "Make the Trainer with app=hp_post_train.APP, and set distill.teacher."
            )
        return self._teacher.attach(batch, loss)

    def optimizer_step(self, lr: float | None = None, *, lr_factor: float = 1.0) -> UpdateOutput:
        """Clip the gradients, update the weights, and clear the gradients.

        `lr` replaces `optimizer.lr`, and groups with a rate of their own keep their ratio to it.
        `lr_factor` multiplies every rate, as a schedule does.
        """
        module = self.module

        def rates() -> list[float]:
            if not module.passes:
                raise InputError("there are no gradients to update with.\nCall forward_backward first.")
            peak = None if lr is None else checks.check_number("lr", lr, may_be_zero=True)
            return module.optimizer.learning_rates(
                peak, checks.check_number("lr_factor", lr_factor, may_be_zero=True)
            )

        with self._computing():
            checked = self._checked("optimizer_step", rates, lambda found: {"learning rates": found})
            if not math.isfinite(norm := module.passes[-1].grad_norm):
                module.skip_update()
                fp16 = f" {OVERFLOWS}" if module.spec.parallel.compute_dtype == torch.float16 else ""
                raise TrainingError(
                    f"the gradient norm is {norm}, so the gradients were dropped and no weight changed.\n"
                    f"Check the loss for a division by 0 or an overflow, or lower the learning rate.{fp16}"
                )
            return module.update(checked)

    def zero_grad(self) -> None:
        """Drop the gradients of the calls since the last update."""
        self._checked("zero_grad", lambda: None)
        self.module.skip_update()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trained weights and the optimizer's state as a checkpoint that loads in any layout.

        It replaces an earlier one from this method, and no other file. Gradients are not saved.
        """
        self._with_folder("save", path, Storage.save)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint of `save` or of a run.

        This drops the gradients, and keeps the reference.
        """
        self._with_folder("load", path, Storage.load)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a Hugging Face folder. An adapter is merged in, and is also written alone to `adapter/`.

        It replaces the unchanged files of an earlier export from this method, and no other file.
        """
        self._with_folder("export", path, Storage.export)

    def _with_folder(
        self, call: str, path: str | os.PathLike[str], action: Callable[[Storage, Path], None]
    ) -> None:
        folder = self._checked(
            call, lambda: Path(path).expanduser().resolve(), lambda found: {"paths": found}
        )
        with quiet_libraries(), self._computing():
            action(self.storage, folder)

    def _checked_batch(
        self,
        call: str,
        samples: Sequence[Sample],
        temperature: float,
        loss: Loss | Distillation | None = None,
        reference: bool = False,
    ) -> GlobalBatch:
        def check() -> GlobalBatch:
            checks.check_number("temperature", temperature, may_be_zero=False)
            if isinstance(loss, Distillation) and temperature != 1:
                raise InputError("a Distillation has a temperature of its own.\nGive it there.")
            if not (loss is None or callable(loss) or isinstance(loss, Distillation)):
                raise InputError(f"loss is a {type(loss).__name__}.\nPass a function of (logprobs, samples).")
            batch = self.pack(samples, loss.size if isinstance(loss, GroupLoss) else 1)
            assert isinstance(batch, GlobalBatch)
            return batch

        def describe(batch: GlobalBatch) -> dict[str, Any]:
            kind = loss.size if isinstance(loss, GroupLoss) else callable(loss) or loss
            options = {"temperatures": temperature, "losses": repr(kind), "values of reference": reference}
            return {"samples": checks.digest_of(batch)} | options

        # A run's packed batches are the same by construction, and its steps need no further collective.
        if self._ranks_agree and isinstance(samples, GlobalBatch):
            return check()
        return checks.on_all_ranks(self.module.mesh, call, check, describe)

    def _checked(
        self, call: str, check: Callable[[], T], describe: Callable[[T], dict[str, Any]] = lambda _: {}
    ) -> T:
        return check() if self._ranks_agree else checks.on_all_ranks(self.module.mesh, call, check, describe)

    @contextmanager
    def _computing(self, *, samples: bool = False) -> Iterator[None]:
        """Apply the process-wide settings that a call needs, and put them back afterwards."""
        if not samples and "_sampling" in vars(self):
            self._sampling.release()
        with ExitStack() as stack:
            stack.enter_context(explaining_out_of_memory())
            stack.enter_context(_plain_autograd(self.module.mesh.device.type))
            stack.enter_context(exact_arithmetic(self.module.spec.config.training))
            if self.module.mesh.traits.is_host:
                stack.enter_context(reusing_freed_memory())
            try:
                yield
            except (RuntimeError, MemoryError) as error:
                # A backward pass cannot be undone, so every call does the same and the caller need not know.
                if ran_out_of_memory(error):
                    self.module.clear_gradients()
                raise


@contextmanager
def _plain_autograd(device_type: str) -> Iterator[None]:
    """Step out of the caller's `no_grad`, `inference_mode` or `autocast`, which would change the result."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device_type, enabled=False):
        yield


def _padded_sum(a: Tensor, b: Tensor) -> Tensor:
    size = max(len(a), len(b))
    return F.pad(a, (0, size - len(a))) + F.pad(b, (0, size - len(b)))
