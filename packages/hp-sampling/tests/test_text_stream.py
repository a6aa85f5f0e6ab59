import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from hp_sampling import TextStream
from hp_testkit.tiny import tiny_tokenizer


def sentence_piece():
    words = ["</s>", "▁", "▁a", "b", "▁▁", "<0xC3>", "<0xA9>", "<0x0A>", "<0xFF>"]
    backend = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("make", [tiny_tokenizer, sentence_piece])
def test_settled_text_begins_the_text_of_all_tokens(make):
    tokenizer, draw = make(), random.Random(0)
    for _ in range(50):
        ids = [*draw.choices(range(1, len(tokenizer)), k=20), tokenizer.convert_tokens_to_ids("b")]
        stream, whole = TextStream(tokenizer, [0]), tokenizer.decode(ids)
        assert all(whole.startswith(stream.add([token])) for token in ids)
        assert stream.add([0]) == whole


def test_what_may_become_a_stop_string_is_held_back():
    tokenizer = tiny_tokenizer()
    stream = TextStream(tokenizer, [], ["aab", "é!"])
    found = [stream.add(tokenizer.encode(text)) for text in ("xa", "a", "a", "é", "?", "aab c")]
    assert found == ["x", "x", "xa", "xaaa", "xaaaé?", "xaaaé?"]
