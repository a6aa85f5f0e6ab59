"""Parses records that are to be answered, and need not have an answer of their own."""

from hp_data.config import DataConfig
from hp_data.errors import RecordError
from hp_data.parsing.fields import Fields
from hp_data.parsing.shapes import Found, RecordParser, detected_prompt
from hp_data.parsing.token_ids import parse_token_ids
from hp_data.parsing.unknown import UnknownShape
from hp_data.schema.records import Origin, Record
from hp_data.wording import listed


class PromptParser(RecordParser):
    """It needs only a prompt, since every other column may be meant for a reward function."""

    def __init__(self, config: DataConfig, *, prefer_token_ids: bool = False, to_learn: bool = False) -> None:
        super().__init__(config, prefer_token_ids=prefer_token_ids, to_learn=False)

    def _record(self, fields: Fields, origin: Origin, noted: set[str], mapped: bool) -> Record:
        if self._is_token_ids(fields, mapped) and not fields.holds("completion_ids"):
            return Record(
                origin, "token ids", prompt_ids=parse_token_ids(fields.take("prompt_ids"), "prompt_ids")
            )
        return super()._record(fields, origin, noted, mapped)

    def _content(self, fields: Fields) -> Found:
        has_answer = "assistant" in self._columns or "chosen" in self._columns
        if not has_answer and (prompt := self._mapped_prompt(fields)):
            return Found("data.columns", prompt)
        unread = dict(fields.unread)
        try:
            if not isinstance((found := super()._content(fields)).content, str):
                return found
        except RecordError:
            if has_answer:
                raise
        # What stands beside the prompt is no answer that hp can read.
        fields.unread = unread
        if prompt := detected_prompt(fields, None):
            return Found("prompt", prompt)
        raise UnknownShape(
            f"none of the columns {listed(fields.names.values())} is known to hold a prompt.\n"
            "Name it in data.columns.user."
        )
