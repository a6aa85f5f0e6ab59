"""A model's folder or an adapter's, prompted as it was trained."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from hp_base import InputError, first_line, note
from hp_data import Message, Origin, Record, place_media
from hp_eval import ProgressMeter, Question, ReplyPrinter
from hp_mesh import choose_device
from hp_models import Family
from hp_sampling import Completion, Labels, Prompt, Reply, Sampler
from hp_trainer.app import App
from hp_trainer.checkpoint import checksums
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.config.reading import as_argument
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import open_to_answer
from hp_trainer.data.labels import listed_labels
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.labels import saved_labels
from hp_trainer.inference.local_model import LocalModel, builder_at_start
from hp_trainer.inference.target import Setting, Target
from hp_trainer.trainer.model.builder import DTYPES, ModelBuilder
from hp_trainer.trainer.model.preprocessor import open_model

# These would make another model than the one that was trained.
_ONLY_IN_TRAINING = ("model.name_or_path", "model.new_tokens", "model.eos_token", "model.from_scratch")


def open_target(
    name: str, settings: Sequence[Setting], schema: type[Config], data: list[str] | None
) -> Target:
    """Open what `eval` or `chat` is pointed at. `data` has the addresses of the records to answer, if any."""
    target = Target.open(name, settings, schema)
    if key := next((key for key in _ONLY_IN_TRAINING if key in target.asked), None):
        raise InputError(
            f"{key} is for training, and cannot change a model that is answering.\nLeave it out."
        )
    if "generation.endpoint" in target.asked and target.config.generation.endpoint:
        raise InputError(
            "generation.endpoint is for training.\nLeave it out; `eval --endpoint` scores a server."
        )
    if not data:
        return target
    saved = target.config.data
    own = (
        one
        for some in (saved.source, saved.eval_source)
        for one in ([some] if isinstance(some, str) else some or ())
    )
    addresses = {one if isinstance(one, str) else one.source for one in own}
    # The run's own file is still decoded as in training.
    is_own = all(addresses & {one, str(Path(one).expanduser().absolute())} for one in data)
    kept = saved.model_dump(include={"encoding", "sheet", "on_error"}, exclude_none=True) if is_own else {}
    keys = [(f"data.{key}", value) for key, value in kept.items() if f"data.{key}" not in target.asked]
    return Target.open(name, [*keys, *settings], schema, other_data=True)


class Generator:
    """Making it reads no weights. On a CPU it computes in fp32, unless the command line says otherwise."""

    def __init__(self, target: Target, app: App) -> None:
        self._config, self._asked = config, asked = target.as_exported, target.asked
        self._target, self._app = target, app
        # A run may have been trained on a device that this machine lacks.
        self.device = choose_device(config.training.device if "training.device" in asked else "auto")
        self.preprocessor = open_to_answer(config, app)
        target.require_language_model(self.preprocessor.source)
        self.prompt_format, source = self.preprocessor.prompt_format(), self.preprocessor.source
        if len(self.preprocessor.tokenizer) > len(source.continued_tokenizer or source.tokenizer):
            raise InputError(
                f"model.chat_template={config.model.chat_template} needs tokens that {target.model} lacks.\n"
                "Leave it out, or train with it first."
            )
        trained_on = source.continued and source.continued.quantization
        if "model.quantization" in asked and config.model.quantization not in (trained_on, "auto", "none"):
            raise InputError(
                "model.quantization is for training, and a model answers as it was trained.\nLeave it out."
            )
        self.context = max(Family.of(source.config).max_positions or math.inf, config.data.max_seq_len or 0)

    @property
    def dtype(self) -> torch.dtype:
        """The device's own type, unless the run chose fp16, or fp32 against an overflow."""
        precision, device = self._config.training.precision, self.device
        if "training.precision" in self._asked and precision in DTYPES:
            return DTYPES[precision]
        if device.traits.is_host:
            return torch.float32
        if precision in ("fp16", "fp32"):
            return DTYPES[precision]
        return device.fast_dtype

    @cached_property
    def model(self) -> LocalModel:
        """A quantized run's export is decoded, and may not fit the accelerator that trained it."""
        config, run = self._config, self._target.run
        decoded = "model.quantization" in self._asked and config.model.quantization == "none"
        exported = partial(
            LocalModel.of_files,
            config,
            self.preprocessor,
            self.device,
            self.dtype,
            "none" if decoded else "auto",
        )
        if decoded or not (run and config.lora.rank):
            return exported()
        if not self.device.traits.is_host:
            return self._quantized(run) or exported()
        try:
            return exported()  # A CPU is much faster on decoded weights, if they fit.
        except InputError:
            if model := self._quantized(run):
                return model
            raise

    @cached_property
    def labels(self) -> Labels | None:
        """What the answers are chosen among: the labels in `data.labels`, or else the run's."""
        config, run = self._target.config, self._target.run
        saved = run and config.data.labels != "off" and saved_labels(run.path, run.exported_step())
        listed = listed_labels(config) if "data.labels" in self._asked or not saved else None
        if listed and not (saved and {*map(saved[0].named, listed.names)} == {*saved[0].names}):
            saved = listed, False
        if saved and not saved[1]:
            note("the labels' probabilities are the model's own, since no held-out records calibrated them")
        return saved[0] if saved else None

    def original(self) -> LocalModel:
        """Return the model that the run began with."""
        return LocalModel(self._base, self._target.config, self.preprocessor, self.device)

    @cached_property
    def _base(self) -> ModelBuilder:
        assert self._target.run
        return builder_at_start(self._target.run, self._target.config, self.preprocessor, self.dtype)

    def _quantized(self, run: RunFolder) -> LocalModel | None:
        """Return the model as the run held it, if that was quantized and can still be had."""
        keys = self._target.config.model
        try:
            if keys.quantization == "none" or (
                keys.quantization == "auto" and not open_model(keys).quantization
            ):
                return None
            return self._as_trained(run)
        except InputError as error:
            if keys.quantization == "nf4":
                note(f"the decoded export answers, and not the quantized model: {first_line(error)}")
            return None

    def _as_trained(self, run: RunFolder) -> LocalModel:
        if not (run.steps() or run.noted("base")):
            raise InputError("without a checkpoint, nothing shows that the base model is still the same.")
        model, step = self.original(), run.exported_step()
        if step and step in run.steps() and not checksums.damage(run.checkpoint(step)):
            model.checkpoint = Checkpoint.read(run.checkpoint(step))
            return model
        adapter = replace(self._target, model=str(run.path / "adapter")).as_exported
        own = open_to_answer(adapter, self._app)
        return LocalModel.of_files(adapter, own, self.device, self.dtype, "auto")

    @cached_property
    def sampler(self) -> Sampler:
        return self.model.load()

    def fits(self, question: Question) -> bool:
        """Return whether a prompt is within the lengths that the model was made or trained for."""
        return len(question.prompt.token_ids) < self.context

    def require_fit(self, question: Question, place: str) -> None:
        if not self.fits(question):
            length = len(question.prompt.token_ids)
            raise InputError(
                f"{place}: it has {length:,} tokens, and the model's context is {self.context:,}.\n"
                f"Shorten it. If the model can read more, add {as_argument('data.max_seq_len', length + 1)}."
            )

    def opening(self, prompt: str, images: Sequence[str] = ()) -> list[Message]:
        """Return a conversation's first turns."""
        system, media = self.prompt_format.settings.system, self.preprocessor.media
        if images and not media:
            raise InputError("--image needs a vision-language model.\nUse hp-vlm-sft chat.")
        turns = [*([Message("system", system)] if system else []), Message("user", prompt)]
        paths = [str(Path(image).absolute()) for image in images]
        return place_media(turns, {"image": paths, "video": []}) if media else turns

    def answer(
        self, turns: Sequence[Message], tools: tuple[dict[str, Any], ...] = (), *, stream: bool = False
    ) -> Reply:
        """Return the reply to a conversation. With `stream`, print it as it comes, and mark a cut."""
        record = Record(Origin("."), "messages", tuple(turns), tools)
        limit = self._config.generation.max_new_tokens
        question = Question(record, self.prompt_format.encode(record, "the prompt"), None, self.prompt_format)
        self.require_fit(question, "the prompt")
        if not stream:
            return question.read(complete(self.sampler, [question.prompt], self._config, limit)[0])
        printer = ReplyPrinter(question, self.sampler.stop_token_ids)
        (found,) = complete(
            self.sampler, [question.prompt], self._config, limit, on_token=lambda _, token: printer.add(token)
        )
        printer.finish(reply := question.read(found))
        if found.finish_reason == "length":
            fix = (
                "raise --max-new-tokens"
                if len(found.token_ids) == limit
                else "the model has no more positions"
            )
            note(f"the answer was cut off after {len(found.token_ids):,} tokens; {fix}")
        return reply


def complete(
    sampler: Sampler, prompts: Sequence[Prompt], config: Config, max_new_tokens: int, **callbacks: Any
) -> list[Completion]:
    """Return one completion of each prompt, as the other `generation` keys say."""
    keys = config.generation
    options = (max_new_tokens, keys.temperature or 0, keys.top_p, config.training.seed)
    return [one for (one,) in sampler.sample(prompts, 1, *options, **callbacks)]


def classify(
    sampler: Sampler, questions: Sequence[Question], labels: Labels, progress: ProgressMeter
) -> list[dict[str, float]]:
    """Return the labels' probabilities for each question, the likeliest first."""
    prompts, answers = [one.prompt for one in questions], [one.label_ids(labels) for one in questions]
    return list(map(labels.probabilities, sampler.score(prompts, answers, on_scored=progress.add_answer)))
