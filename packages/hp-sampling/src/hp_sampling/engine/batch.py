"""The sequences that run together. Each step reads a chunk of the prompts, and then decodes a token a row."""

import math

import torch

from hp_base import ran_out_of_memory
from hp_kernels import PAGE
from hp_mesh import traits_of
from hp_sampling.engine.decoder import Decoder
from hp_sampling.engine.generation import Generation, choose_from
from hp_sampling.engine.media import AroundMedia
from hp_sampling.engine.scheduler import Limits, Scheduler, Sequence
from hp_sampling.engine.step_inputs import Row
from hp_sampling.engine.trial import Batching

_FIRST_TOKENS, _FIRST_BYTES, _FIRST_SHARE = 1 << 16, 1 << 30, 1 / 16
_PASS_IN_STEPS = 0.4  # what a pass over prompts costs beside its tokens, in decoding steps of a full batch


def first_cache_bytes(token_bytes: float, device_bytes: float) -> int:
    """Return what the cache begins with, within its bound. A GPU's captures do not survive its growth."""
    return int(min(_FIRST_TOKENS * token_bytes, _FIRST_BYTES, _FIRST_SHARE * device_bytes))


def _memory_of(device: torch.device) -> float:
    if not traits_of(device).captures_graphs:
        return math.inf
    return int(torch.cuda.get_device_properties(device).total_memory)


class Batch:
    """Runs as many sequences at once as `max_rows` and `cache_bytes` allow, and at least one.

    Attributes:
        refused: The generations with images that this model's passes cannot take.
    """

    def __init__(
        self,
        batching: Batching,
        max_rows: int,
        cache_bytes: int,
        around_media: AroundMedia,
        *,
        repeatable: bool = False,
    ) -> None:
        self._runner = runner = batching.runner
        self._around_media = around_media
        # States get up to a half of the bytes for the rows, and an eighth for their snapshots.
        states = cache_bytes // runner.state_bytes if runner.state_bytes else 0
        rows = max(1, min(max_rows, states // 2)) if runner.state_bytes else max_rows
        left = cache_bytes - (rows + states // 8) * runner.state_bytes
        self._chunk = min(traits_of(runner.device).chunk_tokens, batching.max_tokens)
        limits = Limits(rows, max(left // runner.cache.page_bytes, 2), states // 8, batching.continues)
        self.scheduler, self.decoder = Scheduler(runner, limits), Decoder(runner, rows, repeatable=repeatable)
        first = first_cache_bytes(runner.cache.page_bytes / PAGE, _memory_of(runner.device))
        self._size = min(max(first // runner.cache.page_bytes, 2), limits.pages)
        self._bound_to: list[int] = []
        self._idle_rows = 0  # the steps that waiting prompts have missed since the last pass
        self.refused: list[Generation] = []

    def add(self, generation: Generation) -> None:
        self.scheduler.waiting.append(Sequence(generation))

    def reserve(self) -> None:
        """Take all the memory that the limits allow, now."""
        self.scheduler.grow(self.scheduler.limits.pages)
        self._runner.cache.memory[self.scheduler.pages.touched :].zero_()
        self._runner.rows.make_room(self.scheduler.limits.rows)

    def unbind(self, *, forget: bool = False) -> None:
        self._bound_to = []
        self.decoder.unbind(forget=forget)

    def release(self) -> None:
        self.unbind(forget=not traits_of(self._runner.device).is_host)
        self._runner.release()
        self.scheduler.forget()

    def step(self) -> None:
        scheduler = self.scheduler
        scheduler.remove_ended()
        room = self._chunk if self._reads_now() else 0
        while room > 0 and (tokens := self._admit(room) + self._read(room)):
            room -= tokens
        first = len(scheduler.decoding)
        for row, sequence in enumerate(scheduler.start_decoding(), first):
            self._runner.rows.make_room(self._rows_for(len(scheduler.decoding)))
            self._runner.rows.write(row, sequence.states)
            sequence.states = None
        scheduler.make_room_to_decode()
        if scheduler.decoding:
            self._decode()
        scheduler.remove_ended()

    def _reads_now(self) -> bool:
        """Let a few new prompts gather beside a large batch, since a pass costs much however short it is."""
        scheduler = self.scheduler
        self._idle_rows += min(len(scheduler.waiting), scheduler.limits.rows - len(scheduler.decoding))
        if is_due := bool(scheduler.reading) or self._idle_rows >= _PASS_IN_STEPS * len(scheduler.decoding):
            self._idle_rows = 0
        return is_due

    def _rows_for(self, count: int) -> int:
        """Return the rows of states to hold. They grow in few steps, since each ends every capture."""
        rows = count + len(self.scheduler.reading) + len(self.scheduler.waiting)
        return min(1 << (rows - 1).bit_length(), self.scheduler.limits.rows)

    def _admit(self, room: int) -> int:
        """Start sequences for a pass of so many tokens. Return those read in prompts with images."""
        if not (scheduler := self.scheduler).waiting:
            return 0
        if self._size < scheduler.limits.pages:
            if (wanted := scheduler.pages_wanted()) > self._size:
                # A cache that is in use doubles, so that it seldom moves.
                self._size = max(wanted, 2 * scheduler.pages.size)
            self._size = min(self._size, scheduler.limits.pages)
        scheduler.grow(self._size)
        tokens = 0
        for sequence in scheduler.admit(room):
            if sequence.media:
                tokens += 0 if sequence.computed else len(sequence.token_ids)
                self._read_media(sequence)
        return tokens

    def _read_media(self, sequence: Sequence) -> None:
        """Read a prompt with images, unless the cache has it, and choose the first token."""
        scheduler, tree, generation = self.scheduler, sequence.media, sequence.generation
        assert tree
        if not sequence.computed:
            prompt = generation.request.prompt
            chunk = sequence.chunk(len(prompt.token_ids))
            try:
                with self._around_media(prompt):
                    inputs = scheduler.media.inputs_of(prompt)
                    logits, shift, states = self._runner.prefill_with_media(chunk, inputs)
            except Exception as error:  # Each family fails in its own way, and `generate` has the last word.
                if ran_out_of_memory(error):
                    raise
                scheduler.remove(sequence)
                self.refused.append(generation)
                return
            tree.token_ids, tree.logits, tree.shift = list(prompt.token_ids), logits, shift
            scheduler.has_read(sequence, len(prompt.token_ids), states)
        if sequence.unread < 0:
            assert tree.logits is not None
            choose_from(tree.logits, [generation], [generation.take_settings(self._runner.vocabulary)])
            sequence.token_ids += generation.token_ids
            if generation.ended:
                scheduler.remove(sequence)

    def _read(self, room: int) -> int:
        """Run one pass over prompts, and return its tokens."""
        if chunks := self.scheduler.next_chunks(room):
            states = self._runner.prefill([one.chunk(tokens) for one, tokens in chunks], chunks[0][0].states)
            for sequence, tokens in chunks:
                self.scheduler.has_read(sequence, tokens, states)
        return sum(tokens for _, tokens in chunks)

    def _decode(self) -> None:
        runner, sequences = self._runner, self.scheduler.decoding
        # The caches move only when they grow, or after `unbind`.
        if (held := [len(runner.cache.memory), *map(len, runner.rows.tensors)]) != self._bound_to:
            self.decoder.bind()
            self._bound_to = held
        generations = [one.generation for one in sequences]
        settings = [one.take_settings(runner.vocabulary) for one in generations]
        rows = [
            Row(one.token_ids[-1], one.computed, one.shift, one.table, own)
            for one, own in zip(sequences, settings, strict=True)
        ]
        coming = len(self.scheduler.reading) + len(self.scheduler.waiting)
        logits, choices = self.decoder.step(rows, max(one.strategy for one in generations), coming)
        for one in generations:  # The host draws the next noise while the device works.
            one.settings(runner.vocabulary)
        special = [at for at, one in enumerate(generations) if one.needs_logits]
        for one, (token, *statistics) in zip(generations, choices.tolist(), strict=False):
            if not (one.ended or one.needs_logits):
                one.append(int(token), *statistics)
        if special:
            own = torch.stack([logits[at] for at in special])
            choose_from(own, [generations[at] for at in special], [settings[at] for at in special])
        for sequence in sequences:
            self.scheduler.has_computed(sequence, 1)
            sequence.token_ids += sequence.generation.token_ids[-1:]
