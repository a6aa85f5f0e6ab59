"""A tokenizer under llama.cpp's keys. It is read as transformers runs it, which is how it was trained."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hp_models.gguf.architectures import refusal
from hp_models.io.served_files import special_text_tokens

_CONTRACTIONS, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# llama.cpp knows each way to split text by a name. These have the steps, and BPE's `ignore_merges`.
SPLITTERS: dict[str, tuple[list[str], bool]] = {
    "gpt-2": (["ByteLevel"], False),
    "smollm": (["Digits", "ByteLevel"], False),
    "llama-bpe": ([rf"{_CONTRACTIONS}|{_WORD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"], True),
    "dbrx": ([rf"{_CONTRACTIONS}|{_WORD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"], False),
    "qwen2": ([rf"{_CONTRACTIONS}|{_WORD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"], False),
    "tekken": (
        [rf"{_WORD}{_UPPER}*{_LOWER}+|{_WORD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"],
        True,
    ),
}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass(frozen=True)
class Vocabulary:
    """`splitter` is None for SentencePiece's BPE."""

    tokenizer: PreTrainedTokenizerBase
    merges: list[list[str]]
    splitter: str | None
    space_prefix: bool
    adds_bos: bool

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int]) -> "Vocabulary":
        """Refuse a tokenizer that llama.cpp has no equal of. `prompt` is a usual one's tokens."""
        if not isinstance(tokenizer, PreTrainedTokenizerFast):
            raise refusal("a tokenizer without a tokenizer.json")
        described, added = json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.added_tokens_decoder
        model, bos = described["model"], [tokenizer.bos_token_id]
        if model["type"] != "BPE" or any(token.lstrip or token.rstrip for token in added.values()):
            raise refusal("a tokenizer that is not BPE, or whose special tokens swallow spaces,")
        normalizers = {step["type"] for step in _steps(described["normalizer"], "normalizers")}
        if normalizers - ({"Prepend", "Replace"} if model["byte_fallback"] else {"NFC"}):
            raise refusal("a tokenizer that normalizes text")
        adds_bos = tokenizer.encode("a")[:1] == bos == list(prompt[:1])
        if model["byte_fallback"]:
            return cls(tokenizer, model["merges"], None, _has_space_prefix(tokenizer, prompt), adds_bos)
        steps = [
            name for step in _steps(described["pre_tokenizer"], "pretokenizers") if (name := _name_of(step))
        ]
        splitter = next(
            (name for name, way in SPLITTERS.items() if way == (steps, model["ignore_merges"])), None
        )
        if not splitter:
            raise refusal("this tokenizer's way to split text")
        return cls(tokenizer, model["merges"], splitter, False, adds_bos)

    def add_to(self, writer: Any, size: int, stops: Sequence[int]) -> None:
        """Write `size` tokens, one for each row of the embedding. The first three `stops` end an answer."""
        from gguf import TokenType

        tokenizer, added = self.tokenizer, self.tokenizer.added_tokens_decoder
        known = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = [known.get(number, f"[PAD{number}]") for number in range(size)]
        # llama-server prints no control token, and the model may have learned to write any of these.
        printed = special_text_tokens(tokenizer, stops)

        def kind(number: int) -> TokenType:
            if number in added:
                is_hidden = added[number].special and number not in printed
                return TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
            if not self.splitter and len(tokens[number]) == 6 and tokens[number].startswith("<0x"):
                return TokenType.BYTE
            return TokenType.NORMAL if number in known else TokenType.UNUSED

        writer.add_tokenizer_model("gpt2" if self.splitter else "llama")
        writer.add_tokenizer_pre(self.splitter or "default")
        if self.splitter:
            # llama.cpp cannot load an empty list, and no byte-level text has these two characters.
            writer.add_token_merges([" ".join(pair) for pair in self.merges] or ["\t \t"])
        else:
            # It merges the pair with the highest score first.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in tokens])
            writer.add_add_space_prefix(self.space_prefix)
            tokens = [
                t.replace(_SPACE, " ") if kind(n) == TokenType.USER_DEFINED else t
                for n, t in enumerate(tokens)
            ]
        writer.add_token_list(tokens)
        writer.add_token_types(list(map(kind, range(size))))
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        writer.add_bos_token_id(stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
        for add, token in zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
        ):
            add(token)


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(key, [part])


def _name_of(step: dict[str, Any]) -> str | None:
    """Return a step's name or regex, or None for the one that only maps bytes to characters."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "ByteLevel" if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "Digits"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (
        ("Isolated", False),
        ("Removed", True),
    ):
        return str(step["pattern"].get("Regex"))
    return json.dumps(step)


def _has_space_prefix(tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int]) -> bool:
    """llama.cpp puts a space before every stretch of plain text, or before none."""
    added = tokenizer.added_tokens_decoder
    special = next((token.content for token in added.values()), "")
    at_start, later = (_SPACE in "".join(tokenizer.tokenize(text)) for text in ("a", f"{special}a"))
    if not tokenizer.chat_template:
        return at_start
    if at_start != later and prompt[0] not in added:
        raise refusal(
            "a tokenizer that adds a space only at the start, under a template that begins with text,"
        )
    return later
