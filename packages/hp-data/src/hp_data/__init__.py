"""Turns files, tables and records in memory into token samples and packed batches."""

from hp_data.config import READER_VERSION, DataConfig, LearnFrom, Source
from hp_data.dataset.corpus import Corpus
from hp_data.dataset.loading import Dataset, load_dataset
from hp_data.dataset.prompts import PromptSet, digests_of
from hp_data.encoding.prompt_settings import PromptSettings
from hp_data.encoding.record_encoder import EncodedRecords, RecordEncoder
from hp_data.errors import DataError, PreferenceData, RecordError, bad_record, pair_setting
from hp_data.packing.batches import Batch, pack
from hp_data.packing.dealing import deal_records
from hp_data.packing.load_balancing import Packing, fit_together
from hp_data.parsing.label_columns import label_columns
from hp_data.parsing.parts import place_media
from hp_data.parsing.reading import holds_media, preference_kind, read_records, records_at
from hp_data.report import Report, Sharing
from hp_data.schema import (
    MARKS,
    Attachment,
    MediaReader,
    Medium,
    Message,
    Origin,
    Record,
    Sample,
    ToolCall,
    as_parts,
)
from hp_data.sources.locate import looks_like_address, pin_source
from hp_data.sources.saved import save_records
from hp_data.streaming.head import first_rows
from hp_data.streaming.loading import SavedStream, StreamedDataset, load_stream
from hp_data.streaming.reader import Dealer, Draw, Position
from hp_data.streaming.sieve import Sifted
from hp_data.templates.dialects import template_messages
from hp_data.templates.hermes import servable_template
from hp_data.templates.tokenizer import adapt_tokenizer

__all__ = [
    "MARKS",
    "READER_VERSION",
    "Attachment",
    "Batch",
    "Corpus",
    "DataConfig",
    "DataError",
    "Dataset",
    "Dealer",
    "Draw",
    "EncodedRecords",
    "LearnFrom",
    "MediaReader",
    "Medium",
    "Message",
    "Origin",
    "Packing",
    "Position",
    "PreferenceData",
    "PromptSet",
    "PromptSettings",
    "Record",
    "RecordEncoder",
    "RecordError",
    "Report",
    "Sample",
    "SavedStream",
    "Sharing",
    "Sifted",
    "Source",
    "StreamedDataset",
    "ToolCall",
    "adapt_tokenizer",
    "as_parts",
    "bad_record",
    "deal_records",
    "digests_of",
    "first_rows",
    "fit_together",
    "holds_media",
    "label_columns",
    "load_dataset",
    "load_stream",
    "looks_like_address",
    "pack",
    "pair_setting",
    "pin_source",
    "place_media",
    "preference_kind",
    "read_records",
    "records_at",
    "save_records",
    "servable_template",
    "template_messages",
]
