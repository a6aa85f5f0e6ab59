"""Prompts with images. Their tokens do not say what they show, so each set of images has its own tree."""

import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from hp_sampling.engine.prefix_cache import Page
from hp_sampling.sequences import Prompt

AroundMedia = Callable[[Prompt], AbstractContextManager[object]]
_MOST_TREES = 64


class MediaTree:
    """The pages of the sequences that begin with one prompt and its images.

    Attributes:
        logits: Those after the prompt, [1, vocabulary], once it has been read.
        shift: What the model's later positions differ by.
    """

    def __init__(self, token_ids: list[int]) -> None:
        self.token_ids, self.root, self.shift = token_ids, Page(), 0
        self.logits: Tensor | None = None


class MediaPrompts:
    """Finds each prompt's tree. It holds only the last prompt's pixels."""

    def __init__(self) -> None:
        self._trees = OrderedDict[bytes, MediaTree]()
        self._last: tuple[weakref.ref[Prompt], Mapping[str, Tensor], bytes] | None = None

    def inputs_of(self, prompt: Prompt) -> Mapping[str, Tensor]:
        return self._loaded(prompt)[0]

    def tree_of(self, prompt: Prompt) -> MediaTree:
        """Return the tree of an earlier prompt with the same images that begins this one, or a new one."""
        digest, ids = self._loaded(prompt)[1], list(prompt.token_ids)
        tree = self._trees.pop(digest, None)
        if tree is None or ids[: len(tree.token_ids)] != tree.token_ids:
            tree = MediaTree(ids)
        self._trees[digest] = tree
        if len(self._trees) > _MOST_TREES:
            self._trees.popitem(last=False)
        return tree

    def _loaded(self, prompt: Prompt) -> tuple[Mapping[str, Tensor], bytes]:
        if not (self._last and self._last[0]() is prompt):
            assert prompt.inputs
            self._last = None
            inputs = prompt.inputs()
            self._last = weakref.ref(prompt), inputs, _digest(inputs, len(prompt.token_ids))
        return self._last[1:]


def _digest(inputs: Mapping[str, Tensor], tokens: int) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(inputs.items()):
        # These follow from the tokens, and grow with each turn.
        if name in ("input_ids", "attention_mask") or (
            name.endswith("type_ids") and tensor.shape == (1, tokens)
        ):
            continue
        digest.update(repr((name, tensor.shape, tensor.dtype)).encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
