import pytest

from hp_sampling import macro_f1


def test_each_label_counts_once_and_an_answer_that_is_no_label_is_a_miss():
    references = ["cat"] * 6 + ["dog"] * 2 + ["eel"]
    answers = ["Cat."] * 4 + ["dog", "a cat?", "dog", "cat", ""]
    value, low, high = macro_f1(answers, references)
    # F1 is 2 hits / (answers + references): 8/11 for cat, 2/4 for dog and 0/1 for eel.
    assert value == pytest.approx((8 / 11 + 2 / 4 + 0) / 3) and low < value < high
    assert macro_f1(references, references) == pytest.approx((1, 0.7009, 1), abs=1e-4)  # Wilson's, for 9 of 9
