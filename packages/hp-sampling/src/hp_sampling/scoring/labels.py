"""Labels: when two are the same, and how they differ from sentences."""

import re
import unicodedata

_QUOTES = "\"'`*\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb\u2039\u203a\u300c\u300d\u300e\u300f "
_SENTENCE_ENDS = ".!?\u3002\u061f\u0964"
_CLOSING = _SENTENCE_ENDS + ",;:\u3001\u060c"
# Thai, Lao, Burmese, Khmer, kana and Han put no spaces between their words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_HAN = re.compile("[\u3400-\u9fff]")
_MOST_WORDS, _MOST_CHARACTERS, _LONGEST_PHRASE = 5, 40, 100


def normal_label(text: str) -> str:
    """Return a label without its letter case, its quotes and its closing punctuation."""
    label = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    bare = label.lstrip(_QUOTES + "\u00a1\u00bf").rstrip(_QUOTES + _CLOSING)
    if label.endswith("*") and "*" not in label.rstrip("*"):  # the grade A*, and not emphasis
        return label
    return bare or label


def count_words(text: str) -> float:
    """Return about how many words a text has, also in a script without spaces."""
    han = len(_HAN.findall(text))
    rest, unspaced = _UNSPACED.subn(" ", text)
    spaced = sum(any(map(str.isalnum, word)) for word in rest.split()) if unspaced else len(rest.split())
    return spaced + han / 2 + (unspaced - han) / 4


def is_short(text: str) -> bool:
    """Return whether a text is as short as a label."""
    if len(text) > _MOST_CHARACTERS or count_words(text) > _MOST_WORDS:
        return False
    return not (_UNSPACED.search(text) and count_words(text) > 2 and _is_sentence(text))


def is_phrase(text: str) -> bool:
    """Return whether a text could be a long label, since it is one line and no sentence."""
    return len(text) <= _LONGEST_PHRASE and "\n" not in text and not _is_sentence(text)


def _is_sentence(text: str) -> bool:
    bare = unicodedata.normalize("NFKC", text).rstrip(_QUOTES)
    return "\uff0c" in text or bare.endswith(tuple(_SENTENCE_ENDS))
