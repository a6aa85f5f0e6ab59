"""The models that grade answers: a judge on this machine or at an endpoint, and a reward model."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
)
from transformers.image_utils import is_pil_image

from hp_base import InputError, first_line, note
from hp_data import DataConfig, as_parts
from hp_eval.judge import Scale, UnseenMedia
from hp_eval.prompt_format import PromptFormat
from hp_sampling import Answer, ChatClient, Labels, Prompt, Sampler, ServerError, text_of

_AT_ONCE, _ROOM_TO_REASON = 16, 2048
_WRONG_SETTINGS = (0, 401, 403, 404)  # statuses; 0 is no reply at all
_BATCH_TOKENS = 4096


class ServedGrader:
    """A request that fails has no value, unless it shows a wrong address or key before any has worked.

    A call gives up on its open requests after `seconds`.
    """

    def __init__(self, url: str, model: str | None, seconds: float) -> None:
        self._client = ChatClient(url, model, "HP_JUDGE_KEY", ("judge.endpoint", "judge.endpoint_model"))
        self._seconds, self._has_worked = seconds, False

    def __call__(self, requests: Sequence[str], scale: Scale) -> list[float | None]:
        errors = list[ServerError]()

        def ask(request: str) -> float | None:
            try:
                turns = [{"role": "user", "content": request}]
                text, reason = self._client.complete(turns, _ROOM_TO_REASON, temperature=0)
            except ServerError as error:
                errors.append(error)
                return None
            self._has_worked = True
            return scale.read(said) if reason == "stop" and "<think>" not in (said := text_of(text)) else None

        # This pool's threads are daemons, so a request that hangs does not keep the process alive.
        with ThreadPool(_AT_ONCE) as pool:
            deadline, asked = (
                time.monotonic() + self._seconds,
                [pool.apply_async(ask, [one]) for one in requests],
            )
            for one in asked:
                one.wait(max(deadline - time.monotonic(), 0))
            values = [one.get() if one.ready() else None for one in asked]
        if errors and errors[0].status in _WRONG_SETTINGS and not self._has_worked:
            raise InputError(str(errors[0]))
        if errors:
            note(f"the judge: {first_line(errors[0])}")
        return values


class _Pretrained:
    """A model whose weights load when first asked for, and take a device's memory only during a call."""

    _loader: Any

    def __init__(self, name: str, setting: str, device: torch.device) -> None:
        path = Path(name).expanduser()
        if (path / "run.json").is_file() and (path / "model").is_dir():
            path /= "model"
        self._name = str(path.absolute()) if path.is_dir() else name
        self._setting, self._device = f"{setting}{name}", device
        with self._loading():
            self._config = AutoConfig.from_pretrained(self._name, trust_remote_code=False)
            self._tokenizer: Any = AutoTokenizer.from_pretrained(self._name, trust_remote_code=False)
        positions = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        self.context: int = min(filter(None, (positions, self._tokenizer.model_max_length)))

    @cached_property
    def _model(self) -> Any:
        dtype = torch.float32 if self._device.type == "cpu" else "auto"
        with self._loading(), torch.random.fork_rng(devices=[]):
            model, found = self._loader.from_pretrained(
                self._name, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        if missing := found["missing_keys"]:
            raise InputError(
                f"{self._setting} has no weights for {min(missing)}, so its scores would be random.\n"
                "Name a model that was trained for this."
            )
        return model.eval()

    @contextmanager
    def _on_device(self) -> Iterator[Any]:
        model = self._model
        try:
            with torch.no_grad():
                yield model.to(self._device)
        finally:
            model.cpu()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self._setting} does not load ({first_line(error)}).\n"
                "Name a model on the Hub, or its folder."
            ) from None


class LocalGrader(_Pretrained):
    """Its value is the mean over the scale's replies by their probabilities, so it writes nothing."""

    _loader = AutoModelForCausalLM

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, "judge.model=", device)
        if not self._tokenizer.chat_template:
            raise InputError(f"judge.model={name} has no chat template.\nName a chat model.")
        self._format = PromptFormat(self._tokenizer, DataConfig())

    def __call__(self, requests: Sequence[str], scale: Scale) -> list[float | None]:
        labels = Labels(tuple(scale.values))
        replies = self._format.answer_ids(labels.names, {})
        room = self.context - max(map(len, replies))
        prompts = {at: one for at, text in enumerate(requests) if (one := self._prompt(text, room))}
        with self._on_device() as model:
            logprobs = Sampler(model, self._tokenizer).score([*prompts.values()], [replies] * len(prompts))
        means = {
            at: sum(scale.values[reply] * share for reply, share in labels.probabilities(own).items())
            for at, own in zip(prompts, logprobs, strict=True)
        }
        return [means.get(at) for at in range(len(requests))]

    def _prompt(self, request: str, room: int) -> Prompt | None:
        try:
            prompt = self._format.encode(request, "the judge's request")
        except InputError:  # It spells a turn of the judge's own template.
            return None
        return prompt if len(prompt.token_ids) <= room else None


class RewardModel(_Pretrained):
    """A sequence classifier's one output, as a scoring function. Text past its context gets no score."""

    _loader = AutoModelForSequenceClassification

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, "model:", device)
        self.__name__ = Path(name).name or "model"
        self.has_tower, self._unseen = hasattr(self._config, "vision_config"), UnseenMedia(self._setting)
        if self._config.num_labels != 1:
            raise InputError(
                f"model:{name} is no reward model, which is a sequence classifier with one output.\n"
                "Name one, or let a chat model grade with judge and judge.model."
            )

    def __call__(
        self, prompts: Sequence[Answer], completions: Sequence[Answer], images: Sequence[Any] = (), **_: Any
    ) -> list[float | None]:
        seen: list[list[Any]] = [[]] * len(prompts)
        if images and self.has_tower:  # A run on text hands on any column of that name as it is.
            seen = [list(filter(is_pil_image, own or ())) for own in images]
        self._unseen.tell(prompts, completions, list(map(len, seen)))
        encoded = list(map(self._encode, prompts, completions, seen))
        fitting = [at for at, one in enumerate(encoded) if _length(one) <= self.context]
        if too_long := len(encoded) - len(fitting):
            note(
                f"{self._setting} gives no score to {too_long:,} answers past its {self.context:,} positions"
            )
        scores = dict(zip(fitting, self.score([encoded[at] for at in fitting]), strict=True))
        return [scores.get(at) for at in range(len(encoded))]

    @property
    def pad_token_id(self) -> int | None:
        found: int | None = getattr(self._config.get_text_config(), "pad_token_id", None)
        return found

    def score(self, encoded: Sequence[Any]) -> list[float]:
        """Return the output for each of the tokenizer's encodings, or for a `Prompt` with media."""
        media = {at: one.inputs for at, one in enumerate(encoded) if isinstance(one, Prompt) and one.inputs}
        lengths = {at: _length(one) for at, one in enumerate(encoded) if at not in media}
        # A decoder finds the last token by the config's pad token.
        pads = self.pad_token_id is not None and self._tokenizer.pad_token_id == self.pad_token_id
        queue, scores = sorted(lengths, key=lengths.__getitem__, reverse=True), dict[int, float]()
        with self._on_device() as model:
            for at, inputs in media.items():
                given = {name: value.to(self._device) for name, value in inputs().items()}
                scores[at] = model(**given).logits.item()
            while queue:
                count = max(_BATCH_TOKENS // lengths[queue[0]], 1) if pads else 1
                some, queue = queue[:count], queue[count:]
                batch = self._tokenizer.pad(
                    [encoded[at] for at in some], padding=pads, padding_side="right", return_tensors="pt"
                )
                scores.update(zip(some, model(**batch.to(self._device)).logits[:, 0].tolist(), strict=True))
        return [scores[at] for at in range(len(encoded))]

    def _encode(self, prompt: Answer, completion: Answer, images: Sequence[Any]) -> Any:
        if not (self._tokenizer.chat_template or images):
            return self._tokenizer(text_of(prompt), text_of(completion), verbose=False)
        turns = [
            turn
            for role, part in (("user", prompt), ("assistant", completion))
            for turn in ([{"role": role, "content": part}] if isinstance(part, str) else part)
        ]
        if images:  # Pixels are large, so they are made again when their turn comes.
            inputs = partial(
                self._processor.apply_chat_template,
                _with_images(turns, images),
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
            return Prompt(inputs()["input_ids"][0].tolist(), inputs)
        if self._takes_only_parts:
            turns = [{**turn, "content": as_parts(str(turn.get("content") or ""))} for turn in turns]
        text = self._tokenizer.apply_chat_template(turns, tokenize=False)
        return self._tokenizer(text, add_special_tokens=False, return_token_type_ids=False, verbose=False)

    @cached_property
    def _processor(self) -> Any:
        with self._loading():
            return AutoProcessor.from_pretrained(self._name, trust_remote_code=False)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some vision-language templates write nothing for a text that is no list of parts."""
        turns = [{"role": role, "content": "Xyzzy"} for role in ("user", "assistant")]
        return "Xyzzy" not in self._tokenizer.apply_chat_template(turns, tokenize=False)


def _length(encoded: Any) -> int:
    return len(encoded.token_ids if isinstance(encoded, Prompt) else encoded["input_ids"])


def _with_images(turns: Sequence[Any], images: Sequence[Any]) -> list[dict[str, Any]]:
    """Return the turns as typed parts, with each image where the text says `<image>`."""
    left, typed = list(images), []
    for turn in turns:
        first, *rest = str(turn.get("content") or "").split("<image>", len(left))
        parts = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": "image", "image": left.pop(0)}, {"type": "text", "text": text}]
        typed.append({**turn, "content": [part for part in parts if part.get("text") != ""] or parts})
    return typed
