"""The parsers of the records that post-training learns from, and the choice among all parsers."""

from hp_data.config import DataConfig
from hp_data.parsing.records.preference import PreferenceParser
from hp_data.parsing.records.prompt import PromptParser
from hp_data.parsing.shapes import RecordParser

_PARSERS = {
    "answers": RecordParser,
    "pairs": PreferenceParser,
    "labels": PreferenceParser,
    "prompts": PromptParser,
}


def parser_for(config: DataConfig, *, prefer_token_ids: bool = False, to_learn: bool = True) -> RecordParser:
    """Return the parser of the records that `config.learn_from` asks for."""
    return _PARSERS[config.learn_from](config, prefer_token_ids=prefer_token_ids, to_learn=to_learn)
