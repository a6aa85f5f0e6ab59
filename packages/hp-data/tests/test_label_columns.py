"""Which tables are taken for texts and their labels."""

import csv

import pytest

from hp_data import DataConfig, label_columns, read_records

TEXTS = [f"Where is my parcel number {n}?" for n in range(6)]
WORDS, NUMBERS = ["late", "lost"] * 3, [0, 1] * 3


@pytest.mark.parametrize(
    ("columns", "asked", "found"),
    [
        ({"text": TEXTS, "label": WORDS}, (), ("text", "label")),
        ({"id": range(6), "Text": TEXTS, "category": WORDS}, (), ("Text", "category")),
        ({"Team": WORDS, "What they wrote": TEXTS}, (), ("What they wrote", "Team")),
        ({"text": TEXTS, "label": NUMBERS, "label_text": WORDS}, (), ("text", "label_text")),
        ({"text": TEXTS, "channel": WORDS, "intent": WORDS}, (), ("text", "intent")),
        (
            {"body": TEXTS, "team": WORDS, "done": ["yes"] * 6, "note": ["odd", *[""] * 5]},
            (),
            ("body", "team"),
        ),
        (
            {
                "Ticket": [f"HD-10{n}" for n in range(6)],
                "Date logged": ["1 Mar", "2 Mar"] * 3,
                "Closed": ["2025-03-01", "2025-03-02 10:30"] * 3,
                "Problem": TEXTS,
                "Assigned team": WORDS,
            },
            (),
            ("Problem", "Assigned team"),
        ),
        ({"Employee": WORDS, "What for?": TEXTS, "Expense Type": WORDS}, (), ("What for?", "Expense Type")),
        ({"Customer name": TEXTS, "Sent by": WORDS, "Body": TEXTS, "Team": WORDS}, (), ("Body", "Team")),
        ({"Cost": [f"1.{n}E+02" for n in range(6)], "Body": TEXTS, "Team": WORDS}, (), ("Body", "Team")),
        ({"Customer type": WORDS, "Body": TEXTS, "Team": WORDS}, (), None),
        ({"text": TEXTS, "label": NUMBERS}, ("0", "1"), ("text", "label")),
        ({"text": TEXTS, "label": NUMBERS}, (), None),
        ({"text": TEXTS, "label": NUMBERS, "channel": WORDS}, (), None),
        ({"text": TEXTS, "source": WORDS}, (), None),
        ({"text": TEXTS, "role": ["user", "assistant"] * 3}, (), None),
        ({"text": [text * 50 for text in TEXTS], "topic": WORDS}, (), None),
        ({"message": TEXTS, "channel": WORDS, "team": WORDS}, (), None),
        ({"premise": TEXTS, "hypothesis": TEXTS[::-1], "label": WORDS}, (), None),
        ({"instruction": TEXTS, "output": WORDS, "score": NUMBERS}, (), None),
    ],
)
def test_only_a_table_with_one_text_and_one_label_is_mapped(columns, asked, found, tmp_path):
    with (file := tmp_path / "table.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([columns, *zip(*columns.values(), strict=True)])
    pairs = label_columns(str(file), DataConfig(), asked)
    assert pairs == [found] if found else len(pairs) != 1


def test_a_row_of_totals_is_no_record_but_one_without_its_label_is(tmp_path):
    config = DataConfig(columns={"user": "Text", "assistant": "Team"}, ignore_columns=["id", "cost"])
    (file := tmp_path / "t.csv").write_text("id,Text,cost,Team\n1,late,3,post\n,,,\nTotal,,3,\n")
    assert [record.origin.line for record in read_records(str(file), config)] == [2]
    file.write_text("id,Text,cost,Team\n1,late,3,post\n2,lost,3,\n")
    assert [record.origin.line for record in read_records(str(file), config)] == [2, 3]
