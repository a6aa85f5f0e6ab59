"""Runs completions of any lengths together. One that ends gives its place to the next prompt's."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from hp_sampling._compat import attention_implementation
from hp_sampling.attention import NAME
from hp_sampling.model_runner import ModelRunner
from hp_sampling.sequences import Advance, Request
from hp_sampling.trial import Batching

_PACKED_TOKENS = 1024
_PREFIX_PAYS_FROM = 64  # saved tokens, since it takes a pass of its own

Siblings = Sequence[Request]  # the completions of one prompt


@dataclass(frozen=True)
class Scheduler:
    """Runs as many sequences at once as `max_rows` and `cache_bytes` allow, and at least one."""

    model: PreTrainedModel
    batching: Batching
    max_rows: int
    cache_bytes: int

    def run(self, prompts: Sequence[Siblings], advance: Advance) -> None:
        with attention_implementation(self.model, NAME):
            for group in _by_length(prompts):
                self._run_group(group, advance)

    def _run_group(self, group: Sequence[Siblings], advance: Advance) -> None:
        tokens = max_length(group[0])
        fitting = self.cache_bytes // max(self.batching.row_bytes(tokens), 1)
        rows = max(1, min(self.max_rows, fitting, sum(map(len, group))))
        waiting = deque(some[at : at + rows] for some in group for at in range(0, len(some), rows))
        runner, running = ModelRunner(self.model, rows, tokens), list[Request]()
        prefix = os.path.commonprefix([some[0].prompt_ids[:-1] for some in waiting])
        if not self.batching.stateful and len(prefix) * (len(waiting) - 1) >= _PREFIX_PAYS_FROM:
            runner.share_prefix(prefix)
        else:
            prefix = []
        while waiting or running:
            if admitted := self._admit(waiting, rows - len(running), len(prefix)):
                logits = runner.add([some[0].prompt_ids for some in admitted], [len(s) for s in admitted])
                new = [one for some in admitted for one in some]
                ended = [False] * len(running) + advance(new, logits)
                running += new
            else:
                ended = advance(running, runner.step([one.token_ids[-1] for one in running]))
            if any(ended):
                running = [running[row] for row in runner.remove(ended)]

    def _admit(self, waiting: deque[Siblings], free: int, shared: int) -> list[Siblings]:
        """Take the next prompts whose completions all find a row, up to one pass's tokens."""
        admitted: list[Siblings] = []
        room = 0 if self.batching.stateful else min(_PACKED_TOKENS, self.batching.max_tokens)
        while waiting and len(waiting[0]) <= free:
            room -= len(waiting[0][0].prompt_ids) - shared
            if admitted and room < 0:
                break
            admitted.append(waiting.popleft())
            free -= len(admitted[-1])
        return admitted


def max_length(siblings: Siblings) -> int:
    """Return the most tokens that a prompt and one of its completions can have."""
    return len(siblings[0].prompt_ids) + siblings[0].max_new_tokens


def _by_length(prompts: Sequence[Siblings]) -> Iterator[list[Siblings]]:
    """Yield the prompts in groups, longest first, so that a few long ones do not size the cache for all."""
    group: list[Siblings] = []
    for siblings in sorted(prompts, key=max_length, reverse=True):
        if group and max_length(group[0]) > 2 * max(max_length(siblings), _PACKED_TOKENS // 4):
            yield group
            group = []
        group.append(siblings)
    if group:
        yield group
