"""Tells the special tokens that may be part of an answer from those that give a conversation its form."""

from collections.abc import Collection
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

_CHAT = [{"role": role, "content": "a"} for role in ("system", "user", "assistant")]


def special_text_tokens(tokenizer: PreTrainedTokenizerBase, stops: Collection[int]) -> dict[int, str]:
    """Return the special tokens, by id, that have no role, end no answer, and are not the chat template's."""
    written = str(tokenizer.chat_template)
    for chat in (_CHAT, _CHAT[1:]):  # It may put a role's token together from pieces.
        with suppress(Exception):  # A template can raise anything.
            written += str(tokenizer.apply_chat_template(chat, tokenize=False))
    named = set(map(str, tokenizer.special_tokens_map.values()))
    return {
        number: token.content
        for number, token in tokenizer.added_tokens_decoder.items()
        if token.special and not (number in stops or token.content in named or token.content in written)
    }
