"""Samples on a server with vLLM's API, with token ids in and out, and loads adapters there."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hp_base import seed_of
from hp_sampling.engine.generation import Generation
from hp_sampling.errors import SamplingError, ServerError
from hp_sampling.sampler import Completer

T = TypeVar("T")

_TICK_SECONDS = 0.01
_LARGEST_REPLY = 128 << 20  # A token takes about 100 bytes.
# vLLM takes whatever a request leaves out from the model's generation_config.json.
_PLAIN_SAMPLING = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "watermarking": False,
    "ignore_eos": True,  # Only `stop_token_ids` end an answer.
    # Stop strings are then searched for in the text that the tokenizer gives here.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
}


class ServedNames(NamedTuple):
    base: str
    context: int | None  # the most tokens of a prompt with its answer
    adapters: list[str]


class VllmClient:
    """A server that is silent for `seconds` has failed. Errors call `url` and `seconds` by their `settings`.

    `key_variable` names the key in the environment. A call that fails raises ServerError.
    """

    def __init__(self, url: str, key_variable: str, seconds: float, settings: tuple[str, str]) -> None:
        from hp_sampling.clients.api import ApiClient  # OpenAI's library takes a second to import.

        # A request may queue for any time, as long as others are answered.
        self._api = ApiClient(url, key_variable, settings[0], seconds=None, largest=_LARGEST_REPLY)
        self.url, self.seconds, self._seconds_setting = self._api.url, seconds, settings[1]

    def names(self) -> ServedNames:
        reply = self._awaited(partial(self._api.call, "models"))
        try:
            base = next(card for card in reply["data"] if not card.get("parent"))
            adapters = [str(card["id"]) for card in reply["data"] if card.get("parent")]
            return ServedNames(str(base["id"]), int(base.get("max_model_len") or 0) or None, adapters)
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
            raise ServerError(f"{self.url} lists no model.\nName a server with vLLM's API.") from None

    def load(self, name: str, folder: Path) -> None:
        """Have the server read an adapter in peft's form. It may read the files again until `unload`."""
        try:
            self._manage("load_lora_adapter", lora_name=name, lora_path=str(folder))
        except ServerError as error:
            # The first try may have arrived, though its reply did not.
            if error.status != 400 or name not in self.names().adapters:
                raise

    def unload(self, name: str) -> None:
        try:
            self._manage("unload_lora_adapter", lora_name=name)
        except ServerError as error:
            if not error.status:  # vLLM also refuses one that has left its cache already.
                raise

    def complete(self, generation: Generation, model: str) -> Future[list[tuple[int, float]]]:
        """Start to draw a generation's tokens, each with the log-probability that the server reports."""
        request, prompt = generation.request, list(generation.request.prompt.token_ids)
        body = _PLAIN_SAMPLING | {
            "model": model,
            "prompt": prompt,
            "max_tokens": int(request.max_new_tokens),
            "temperature": float(request.temperature),
            "top_p": float(request.top_p),
            "seed": seed_of([*map(int, request.seeds)], prompt, request.first + generation.number),
            "stop": list(request.stop),
            "stop_token_ids": sorted(generation.stop_token_ids),
            "logprobs": 0,
            "return_token_ids": True,
        }

        def drawn() -> list[tuple[int, float]]:
            while not generation.ended:
                try:
                    return self._tokens_in(self._api.call("completions", body), model, prompt)
                except ServerError as error:
                    if error.status != 429:  # Other ranks may fill the server's queue for long.
                        raise
            return []

        return _in_background(drawn)

    def silence(self) -> ServerError:
        return ServerError(
            f"{self.url} has answered nothing for {self.seconds:g} s.\n"
            f"Restart the server. If an answer takes that long, raise {self._seconds_setting}."
        )

    def _tokens_in(self, reply: dict[str, Any], model: str, prompt: list[int]) -> list[tuple[int, float]]:
        try:
            (choice,) = reply["choices"]
            pairs = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
            is_sound = all(type(token) is int and math.isfinite(value) for token, value in pairs)
            if is_sound and reply["model"] == model and choice["prompt_token_ids"] == prompt:
                return pairs
        except (LookupError, TypeError, ValueError):
            pass
        raise ServerError(
            f"the reply of {self.url} lacks the tokens with their log-probabilities, or is for another "
            "prompt or model.\nName a server that obeys vLLM's return_token_ids."
        )

    def _manage(self, path: str, **body: str) -> None:
        # vLLM answers 500 to an adapter that it cannot take, which more tries would not change.
        self._awaited(partial(self._api.text, path, body, retries=1))

    def _awaited(self, work: Callable[[], T]) -> T:
        if not wait([future := _in_background(work)], self.seconds).done:
            raise self.silence()
        return future.result()


class RemoteSampler(Completer):
    """It asks a server for each completion apart, with a seed of its own. `beat` is called while it waits.

    A completion's `logprobs` are what the server reports, like its `sampled_logprobs`. Its `entropies` are
    the negatives of those, whose mean estimates the entropy.

    Attributes:
        model: The name of the base or the adapter that answers.
    """

    has_logits = False

    def __init__(
        self,
        server: VllmClient,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        max_batch_size: int = 128,
        beat: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(config, tokenizer, max_batch_size)
        self._server, self._beat, self.model = server, beat, ""
        self._waiting, self._heard_at = deque[Generation](), 0.0
        self._sent: dict[Future[list[tuple[int, float]]], Generation] = {}

    def drain(self) -> None:
        """Wait for the replies that nobody wants any more, since the server needs their adapter till then."""
        while self._sent:
            self.step()

    def abort(self, error: Exception | None = None) -> None:
        super().abort(error)
        self._waiting.clear()
        if isinstance(error, ServerError):
            self._sent = {}

    def _add(self, generation: Generation) -> None:
        if generation.needs_logits or generation.request.prompt.inputs:
            raise SamplingError(
                f"{self._server.url} is sent tokens alone, and no image, constraint, given answer or "
                "top_logprobs.\nSample in this process."
            )
        if not self._open:
            self._heard_at = time.monotonic()
        self._waiting.append(generation)

    def _advance(self) -> None:
        while self._waiting and len(self._sent) < self.max_batch_size:
            generation = self._waiting.popleft()
            self._sent[self._server.complete(generation, self.model)] = generation
        self._beat()
        for future in _first_of(self._sent):
            self._heard_at, generation = time.monotonic(), self._sent.pop(future)
            if not generation.ended:
                self._fill(generation, future.result())
        if self._sent and time.monotonic() > self._heard_at + self._server.seconds:
            raise self._server.silence()

    def _fill(self, generation: Generation, drawn: list[tuple[int, float]]) -> None:
        for token, logprob in drawn:
            if not 0 <= token < self.vocab_size:
                raise ServerError(
                    f"{self._server.url} drew the unknown token {token}.\nServe the same model."
                )
            sampled = logprob if generation.request.temperature else 0.0
            generation.append(token, logprob, sampled, -sampled)
            if generation.ended:
                return
        raise ServerError(
            f"{self._server.url} ended an answer after {len(drawn)} of {generation.request.max_new_tokens} "
            "tokens, at no stop token.\nGive the server a longer context, and no token limit of its own."
        )


def _first_of(futures: Collection[Future[T]]) -> set[Future[T]]:
    return wait(futures, _TICK_SECONDS, FIRST_COMPLETED).done


def _in_background(work: Callable[[], T]) -> Future[T]:
    """Run on a daemon thread. An executor's would keep the process alive while a server hangs."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
