"""The running sequences of one model. They fill the cache's first rows, without gaps.

The states of convolution, linear-attention and state-space layers are held in transformers' own cache.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from hp_sampling.attention import ForwardMode, forward_mode
from hp_sampling.keys_values import Decode, KeysAndValues, KeyValueCache, PackedPrompt, Prefill

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class StatesOnly(DynamicCache):
    """A cache that holds no keys and values, since the sampler's attention has those."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def places(self) -> list[tuple[dict[Any, Any], Any]]:
        """Return the dict and the key of each state that a pass has left."""
        holders = (
            vars(layer).get(name, {}) for layer in self.layers for name in ("conv_states", "recurrent_states")
        )
        return [(holder, key) for holder in holders for key in holder if holder[key] is not None]


class StateCache:
    """Each of a model's states, with a row for each running sequence. `first` has seen one prompt."""

    def __init__(self, first: StatesOnly, rows: int) -> None:
        self._cache, self._places = first, first.places()
        self.tensors: list[Tensor] = [
            holder[key].new_zeros(rows, *holder[key].shape[1:]) for holder, key in self._places
        ]

    def write_prompt(self, rows: slice, filled: StatesOnly) -> None:
        for tensor, (holder, key) in zip(self.tensors, filled.places(), strict=True):
            tensor[rows] = holder[key]

    @contextmanager
    def first_rows(self, count: int) -> Iterator[StatesOnly]:
        """Yield a cache for one pass over so many rows."""
        views = [tensor[:count] for tensor in self.tensors]
        for view, (holder, key) in zip(views, self._places, strict=True):
            holder[key] = view
        yield self._cache
        for view, (holder, key) in zip(views, self._places, strict=True):
            if holder[key] is not view:
                view.copy_(holder[key])


class ModelRunner:
    """Runs up to `rows` sequences of `max_tokens` through a model that attends by `attention.NAME`."""

    def __init__(self, model: PreTrainedModel, rows: int, max_tokens: int) -> None:
        self._model, self._rows, self._device = model, rows, model.device
        self._keys_values = KeyValueCache(rows, max_tokens)
        self._prefix: list[KeysAndValues] = []
        self._prefix_length = 0
        self._states: StateCache | None = None
        self._lengths: list[int] = []
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = next(name for name in _CACHE_ARGUMENTS if name in arguments)
        self._picks_logits = "logits_to_keep" in arguments

    @property
    def stateful(self) -> bool:
        """Whether layers carry a state, so that prompts cannot be packed. One prompt must have been added."""
        return bool(self._states and self._states.tensors)

    def row_bytes(self, tokens: int) -> int:
        """Return what one sequence of so many tokens takes. One prompt must have been added."""
        states = sum(tensor[0].nbytes for tensor in self._states.tensors) if self._states else 0
        return states + sum(layer.row_bytes(tokens) for layer in self._keys_values.layers)

    def share_prefix(self, token_ids: Sequence[int]) -> None:
        """Compute the tokens that all prompts begin with. Each must be longer."""
        prefill = Prefill(None, [PackedPrompt(slice(0, len(token_ids)), slice(0))], ())
        self._forward(prefill, self._new_states(), [token_ids], [range(len(token_ids))], [len(token_ids) - 1])
        self._prefix, self._prefix_length = prefill.kept, len(token_ids)

    def add(self, prompts: Sequence[Sequence[int]], counts: Sequence[int]) -> Tensor:
        """Start so many rows from each prompt, and return their first logits, [new rows, vocabulary]."""
        start, states = self._prefix_length, self._new_states()
        bounds = list(accumulate((len(prompt) - start for prompt in prompts), initial=0))
        rows = pairwise(accumulate(counts, initial=len(self._lengths)))
        packed = [PackedPrompt(slice(*t), slice(*r)) for t, r in zip(pairwise(bounds), rows, strict=True)]
        (logits,) = self._forward(
            Prefill(self._keys_values, packed, self._prefix),
            states,
            [[token for prompt in prompts for token in prompt[start:]]],
            [[position for prompt in prompts for position in range(start, len(prompt))]],
            [end - 1 for end in bounds[1:]],
        )
        self._states = self._states or StateCache(states, self._rows)
        self._states.write_prompt(packed[0].rows, states)
        self._lengths += [len(p) for p, count in zip(prompts, counts, strict=True) for _ in range(count)]
        return torch.repeat_interleave(logits, self._tensor(counts), 0, output_size=sum(counts))

    def step(self, token_ids: Sequence[int]) -> Tensor:
        """Append a token to each row, and return the next logits, [rows, vocabulary]."""
        assert self._states
        decode = Decode(self._keys_values, self._tensor(self._lengths), max(self._lengths) + 1)
        with self._states.first_rows(len(token_ids)) as states:
            logits = self._forward(decode, states, [[t] for t in token_ids], [[n] for n in self._lengths])
        self._lengths = [length + 1 for length in self._lengths]
        return logits[:, 0]

    def remove(self, ended: Sequence[bool]) -> list[int]:
        """Fill the places of the rows that have ended with the last ones, and return each row's old index."""
        assert self._states
        order = list(range(len(ended) - sum(ended)))
        holes = [row for row in order if ended[row]]
        moved = [row for row in range(len(order), len(ended)) if not ended[row]]
        tensors = [*self._states.tensors, *(t for layer in self._keys_values.layers for t in layer.tensors)]
        if holes:
            targets, sources = self._tensor(holes), self._tensor(moved)
            for tensor in tensors:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))
        for hole, row in zip(holes, moved, strict=True):
            order[hole] = row
        self._lengths = [self._lengths[row] for row in order]
        return order

    def _new_states(self) -> StatesOnly:
        return StatesOnly(config=self._model.config)

    def _tensor(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _forward(
        self,
        mode: ForwardMode,
        states: StatesOnly,
        token_ids: Sequence[Sequence[int]],
        positions: Sequence[Sequence[int]],
        wanted: Sequence[int] | None = None,
    ) -> Tensor:
        """Return the logits at the `wanted` tokens, or at all, [batch, tokens, vocabulary]."""
        picked = {"logits_to_keep": self._tensor(wanted)} if wanted and self._picks_logits else {}
        with forward_mode(mode):
            logits: Tensor = self._model(
                input_ids=self._tensor(token_ids),
                position_ids=self._tensor(positions),
                use_cache=True,
                **{self._cache_argument: states},
                **picked,
            ).logits
        return logits[:, list(wanted)] if wanted and not picked else logits
