import pytest
import torch

from hp_kernels import (
    PAGE,
    Pages,
    PageTable,
    Scoring,
    Strategy,
    choose_tokens,
    noise_size,
    paged_attention,
)
from hp_kernels.cpu import few_rows
from hp_kernels.decoding import attention, choice
from hp_kernels.decoding.pages import attend_in_torch

TYPES = [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)]
LENGTHS = [1, PAGE, PAGE + 1, 300]


def one_by_one(query, keys, values, scoring):
    position, rows = len(keys) - 1, []
    for head, own in enumerate(query.double()):
        shared = head * keys.shape[1] // len(query)
        size = scoring.window or len(keys)
        seen = [
            at
            for at in range(len(keys))
            if (at // size == position // size if scoring.chunked else position - at < size)
        ]
        scores = keys[seen, shared].double() @ own * scoring.scale
        scores = scoring.softcap * (scores / scoring.softcap).tanh() if scoring.softcap else scores
        sink = [] if scoring.sinks is None else [scoring.sinks[head : head + 1].double()]
        rows.append(torch.cat([scores, *sink]).softmax(0)[: len(seen)] @ values[seen, shared].double())
    return torch.stack(rows)


@pytest.mark.parametrize("attend", [paged_attention, attend_in_torch])
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize(("group", "width", "value_width"), [(1, 7, 5), (3, 64, 64), (6, 40, 88)])
def test_paged_attention_equals_each_rows_own(attend, dtype, tolerance, group, width, value_width):
    torch.manual_seed(0)
    keys, values = ([torch.randn(n, 2, size).to(dtype) for n in LENGTHS] for size in (width, value_width))
    query, sinks = torch.randn(len(LENGTHS), 2 * group, width).to(dtype), torch.randn(2 * group)
    counts = torch.tensor([-(-n // PAGE) for n in LENGTHS])
    pages, starts = torch.randperm(40)[: counts.sum()], counts.cumsum(0) - counts
    table = PageTable(torch.tensor(LENGTHS).int() - 1, starts.int(), pages.int(), int(counts.max()))
    for scoring in (Scoring(0.2), Scoring(0.2, 21, False, 2.0, sinks), Scoring(0.2, 40, True)):
        shapes = (40, 2, width, PAGE), (40, 2, PAGE, value_width)
        cache = Pages(*(torch.full(shape, torch.nan, dtype=dtype) for shape in shapes))
        for start, key, value in zip(starts, keys, values, strict=True):
            at = torch.arange(len(key) - 1)
            cache.write(pages[start + at // PAGE], at % PAGE, key[:-1], value[:-1])
        new = (torch.stack([one[-1] for one in some]) for some in (keys, values))
        found = attend(query, *new, cache, table, scoring)
        expected = torch.stack([one_by_one(*own, scoring) for own in zip(query, keys, values, strict=True)])
        torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=0)
    assert attention.CHECK.passes(torch.device("cpu"), dtype, group, width, value_width)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_ways_choose_the_same_tokens_with_their_true_statistics(dtype):
    torch.manual_seed(0)
    logits = (3 * torch.randn(240, 1003)).to(dtype)
    logits[:, ::7] = -torch.inf
    own = torch.tensor([[0, 1], [1, 1], [0.5, 1], [1.4, 0.6]]).repeat(60, 1)
    settings = torch.cat([own, torch.empty(240, noise_size(1003)).exponential_()], 1)
    found = choose_tokens(logits, settings, Strategy.NUCLEUS)
    assert choice.CHECK.passes()
    torch.testing.assert_close(found, choice._in_torch(logits, settings, Strategy.NUCLEUS), atol=2e-5, rtol=0)
    for row, (temperature, top_p), (token, logprob, sampled, entropy) in zip(
        logits.double(), own.tolist(), found.tolist(), strict=True
    ):
        assert logprob == pytest.approx(row.log_softmax(0)[int(token)].item(), abs=1e-5)
        if not temperature:
            assert (token, sampled, entropy) == (row.argmax(), 0, 0)
            continue
        scaled = torch.distributions.Categorical(logits=row / temperature)
        assert (sampled, entropy) == pytest.approx(
            (scaled.logits[int(token)].item(), scaled.entropy().item()), abs=2e-5
        )
        assert scaled.probs[row > row[int(token)]].sum() < top_p


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_logit_that_is_not_finite_shows_in_the_result(fault, temperature):
    logits, settings = torch.randn(2, 300), torch.ones(2, 2 + noise_size(300))
    logits[0, 290], logits[1], settings[:, 0] = fault, fault, temperature
    found = choose_tokens(logits, settings, Strategy.TEMPERATURE)
    assert not found[:, 1].isfinite().any() and found[:, 0].max() < 300


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("rows", [1, 2, 3, 7, 16, 37, 64, 90])
@pytest.mark.parametrize(("depth", "columns"), [(8, 5), (83, 130), (576, 67), (2500, 33)])
def test_few_rows_are_multiplied_exactly(dtype, tolerance, rows, depth, columns):
    torch.manual_seed(0)
    a, weights, start = (
        torch.randn(shape).to(dtype) for shape in [(rows, depth), (3, columns, depth), (rows, columns)]
    )
    weights /= depth**0.5
    products = a.double() @ weights.double().mT
    for given in (None, start[0], start):
        found = few_rows.multiply(torch.empty_like(start), given, a, weights[0].T)
        expected = products[0] if given is None else products[0] + given
        torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=0)
    ends = torch.tensor([rows // 3, rows // 3, rows], dtype=torch.int32)
    found = few_rows.multiply_groups(torch.empty_like(start), a, weights.mT, ends)
    expected = torch.cat([products[0, : rows // 3], products[2, rows // 3 :]])
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=0)
