"""Drives an engine, or a server, through one list of prompts."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from hp_sampling.engine.client import SamplingClient
from hp_sampling.engine.engine import Engine
from hp_sampling.engine.generation import Generation
from hp_sampling.sequences import Completion, Matcher, Prompt, Request


class Completer(SamplingClient):
    """A client that also completes whole lists of prompts.

    Attributes:
        keeps_cache: Whether a call may use what earlier ones computed. Then say when the weights change.
    """

    keeps_cache = False

    def sample(
        self,
        prompts: Sequence[Sequence[int] | Prompt],
        n: int = 1,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int | Sequence[int] = 0,
        *,
        stop: str | Sequence[str] | None = None,
        constraint: Callable[[], Matcher] | None = None,
        only: Collection[int] | None = None,
        on_token: Callable[[int, int], object] | None = None,
        on_completion: Callable[[int, Completion], object] | None = None,
    ) -> list[list[Completion]]:
        """Return `n` completions of each prompt's token ids. Temperature 0 is greedy.

        The random numbers depend on `seed`, the prompt's tokens, the completion's number and the position.
        A prompt that comes again goes on counting its completions, so they differ.

        With `only`, the prompts at other indices get none, so that processes can divide one call.
        `on_token` and `on_completion` get a prompt's index, with each token and completion as it comes.
        """
        stops = (stop,) if isinstance(stop, str) else () if stop is None else stop
        like = Request(Prompt(()), n, max_new_tokens, temperature, top_p, seed, 0, stops, constraint)
        given = [
            self.checked(one if isinstance(one, Prompt) else Prompt(one), f"prompts[{index}]")
            for index, one in enumerate(prompts)
        ]
        earlier, requests = Counter[tuple[int, ...]](), dict[int, Request]()
        for index, prompt in enumerate(given):
            if only is None or index in only:
                first = earlier[tuple(prompt.token_ids)]
                requests[index] = replace(like, prompt=prompt, n=n if temperature else 1, first=first)
            earlier[tuple(prompt.token_ids)] += n
        done: list[dict[int, Completion]] = [{} for _ in given]

        def hear(index: int, generation: Generation) -> None:
            if on_token:
                on_token(index, generation.token_ids[-1])
            if generation.finish_reason:
                # Greedy completions are all alike.
                for number in [generation.number] if temperature else range(n):
                    done[index][number] = generation.completion()
                    if on_completion:
                        on_completion(index, done[index][number])

        self._run(requests, hear)
        return [[some[number] for number in sorted(some)] for some in done]

    def score(
        self,
        prompts: Sequence[Prompt],
        answers: Sequence[Sequence[Sequence[int]]],
        *,
        only: Collection[int] | None = None,
        on_scored: Callable[[], object] | None = None,
    ) -> list[list[float]]:
        """Return the log-probability of each of each prompt's `answers`. A prompt is computed once.

        `only` is as in `sample`. `on_scored` is called once for each prompt.
        """
        own = range(len(prompts)) if only is None else only
        requests = {index: Request.scoring(prompts[index], answers[index]) for index in own}
        done: list[dict[int, float]] = [{} for _ in prompts]

        def hear(index: int, generation: Generation) -> None:
            if generation.finish_reason:
                done[index][generation.number] = sum(generation.logprobs)
                if on_scored and len(done[index]) == generation.request.n:
                    on_scored()

        self._run(requests, hear)
        return [[some[number] for number in sorted(some)] for some in done]

    def _run(self, requests: dict[int, Request], hear: Callable[[int, Generation], None]) -> None:
        # The longest go first, so that the batch ends together. Equal ones stay neighbours.
        queue = sorted(requests, key=lambda index: (len(requests[index].prompt.token_ids), -index))
        try:
            while queue or self.unfinished:
                # Each step looks at all that were submitted.
                while queue and self.unfinished < 2 * self.max_batch_size:
                    index = queue.pop()
                    self.submit(requests[index], partial(hear, index))
                for generation in self.step():
                    if generation.error:
                        raise generation.error
        except BaseException:
            self.abort()
            raise
        finally:
            if not self.keeps_cache:
                self.reset()


class Sampler(Engine, Completer):
    """An engine that also completes whole lists of prompts, from the model's current weights."""
