"""A spreadsheet of texts and labels that a tiny model can learn, and plain transformers' view of it."""

import csv
import random

import torch
from transformers import AutoTokenizer

from hp_testkit import oracle

# One label begins another, so only its end token tells them apart.
LETTERS = {"pay": "ab", "payé": "cd", "ship it": "ef"}


def labelled_rows(count, seed=0):
    draw = random.Random(seed)
    labels = [list(LETTERS)[at % 3] for at in range(count)]
    return [("".join(draw.choices(LETTERS[label] * 2 + "abcdef", k=9)), label) for label in labels]


def write_sheet(file, rows, header=("id", "Customer message", "Team")):
    with file.open("w", newline="", encoding="utf-8-sig") as stream:
        csv.writer(stream).writerows([header, *((at, *row) for at, row in enumerate(rows))])
    return file


@torch.no_grad()
def plain_logprobs(folder, texts, labels):
    """Each label's log-probability with its end token, [texts, labels], one forward pass each."""
    model, tokenizer = oracle.load(folder), AutoTokenizer.from_pretrained(folder)

    def of(text, label):
        turns = [{"role": "user", "content": text}]
        prompt = tokenizer.encode(
            tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        )
        answer = tokenizer.encode(f"{label}<|im_end|>")
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    return torch.tensor([[of(text, label) for label in labels] for text in texts])
