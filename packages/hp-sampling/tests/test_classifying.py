"""The log-probabilities of given answers, which answers are labels, and their calibration."""

import numpy as np
import pytest
import torch

from hp_sampling import Labels, Prompt, Sampler
from hp_testkit.tiny import tiny_model, tiny_tokenizer


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "bloom"])
@torch.no_grad()
def test_answers_get_plain_transformers_logprobs(family):
    model, prompts = tiny_model(family), [list(range(5, 45)), [7]]
    answers = [[9, 2], [9, 10, 2], [2, 11, 12, 2], [13]]  # 2 is the stop token.
    found = Sampler(model, tiny_tokenizer(), max_batch_size=3).score(
        list(map(Prompt, prompts)), [answers] * 2
    )

    def plain(prompt, answer):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return float(logits.log_softmax(-1)[range(len(answer)), answer].sum())

    assert found == [pytest.approx([plain(prompt, one) for one in answers], abs=1e-4) for prompt in prompts]


@pytest.mark.parametrize(
    ("answers", "names"),
    [
        ({"yes": 5, "Yes.": 1, "no": 4}, ("no", "yes")),
        ({"0": 5, "1": 5}, None),
        ({"low": 5, "high": 5, "3": 5}, None),
        ({"yes": 9}, None),
        ({"Paris": 2, "Rome": 2, "Oslo": 2}, None),
        ({"Paris": 20, "Rome": 1, "Oslo": 1, "Bern": 1}, None),
        ({'{"a": 1}': 5, '{"a": 2}': 5}, None),
        (
            {
                "We open at nine, and close at five in the afternoon.": 5,
                "Ask at the desk, on the first floor.": 5,
            },
            None,
        ),
    ],
)
def test_labels_are_few_short_and_no_numbers(answers, names):
    assert Labels.among(answers) == (names and Labels(names))


def test_calibration_finds_the_true_temperature_and_is_not_made_certain_by_a_few_right_answers():
    draw, labels = np.random.default_rng(0), Labels(tuple("abcd"))
    logits = 2 * draw.standard_normal((3000, 4))
    references = [labels.names[at] for at in (logits + draw.gumbel(size=logits.shape)).argmax(1)]
    assert labels.calibrated(3 * logits, references).temperature == pytest.approx(3, rel=0.1)
    sure = labels.calibrated([[0, -20, -20, -20]] * 10, ["a"] * 10)
    assert 0.9 < sure.probabilities([0, -20, -20, -20])["a"] < 0.999
