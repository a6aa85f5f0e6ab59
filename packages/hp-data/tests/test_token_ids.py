"""Records of `prompt_ids` and `completion_ids` give one sample whose targets are the completion."""

import numpy as np
import pytest
import torch
from loading import learned, load, tokens_of, turns
from styles import styled

from hp_data import DataConfig, RecordEncoder, RecordError

IDS = {"prompt_ids": [5, 6], "completion_ids": [7, 0, 9]}
EXPECTED = [([5, 6, 7, 0, 9], [0, 0, 1, 1, 1])]


def encoded(record, **settings):
    samples = RecordEncoder(styled("chatml"), DataConfig(**settings))(record)
    assert all((s.input_ids.dtype, s.weights.dtype) == (np.int32, np.float32) for s in samples)
    return [(sample.input_ids.tolist(), sample.weights.tolist()) for sample in samples]


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        torch.tensor,
        lambda ids: list(np.uint16(ids)),
        lambda ids: list(torch.tensor(ids)),
    ],
)
def test_ids_may_be_lists_arrays_or_tensors(form):
    assert encoded({column: form(ids) for column, ids in IDS.items()}) == EXPECTED


def test_the_encoder_ignores_other_columns_and_settings():
    others = {"messages": turns("q", "a"), "text": "t", "logprobs": torch.zeros(3), "env": object()}
    assert (
        encoded(IDS | others, system="s", train_on="all", columns={"user": "u", "assistant": "a"}) == EXPECTED
    )


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"prompt_ids": []}, "prompt_ids is empty, so no token predicts"),
        ({"completion_ids": np.zeros(0, int)}, "completion_ids is empty"),
        ({"completion_ids": None, "text": "t"}, "no completion_ids"),
        ({"prompt_ids": None}, "no prompt_ids"),
        ({"completion_ids": [7, -100]}, r"completion_ids\[1\] is -100"),
        ({"completion_ids": [2**32 + 7]}, "not a token id"),
        ({"prompt_ids": torch.tensor([1.0, 2.5])}, r"prompt_ids\[0\] is 1.0"),
        ({"prompt_ids": [True]}, "not a token id"),
        ({"prompt_ids": ["5"]}, "not a token id"),
        ({"prompt_ids": torch.tensor([[5, 6]])}, "more than one dimension"),
        ({"prompt_ids": 5}, "of type int"),
        ({"prompt_ids": {5, 6}}, "of type set"),
    ],
)
def test_bad_ids_are_refused_with_a_fix(change, said):
    with pytest.raises(RecordError, match=said + r".*\n\w+"):
        encoded(IDS | change)


def test_too_many_ids_are_refused_unless_a_cut_or_a_drop_is_asked_for():
    for policy in ("auto", "error"):
        assert encoded(IDS, max_seq_len=5, too_long=policy) == EXPECTED
        with pytest.raises(RecordError, match="5 tokens, over data.max_seq_len=4"):
            encoded(IDS, max_seq_len=4, too_long=policy)
    assert encoded(IDS, max_seq_len=3, too_long="cut") == [([5, 6, 7], [0, 0, 1])]
    assert encoded(IDS, max_seq_len=2, too_long="cut") == encoded(IDS, max_seq_len=4, too_long="drop") == []


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
def test_a_file_may_hold_ids_alone_or_among_other_shapes(suffix):
    assert tokens_of(load([IDS], suffix=suffix)) == EXPECTED
    pair = {"prompt": "q", "completion": "a"}
    mixed = load([dict.fromkeys(pair) | IDS, pair | dict.fromkeys(IDS)], suffix=suffix)
    assert tokens_of(mixed) == EXPECTED + tokens_of(load([pair]))


def test_a_file_with_text_beside_its_ids_trains_on_the_text_and_says_so():
    dataset = load([{"prompt": "q", "completion": "a"} | IDS])
    assert learned(dataset) == [["a<|im_end|>"]]
    assert dataset.corpus.stores[0].unused_columns == ["completion_ids", "prompt_ids"]
