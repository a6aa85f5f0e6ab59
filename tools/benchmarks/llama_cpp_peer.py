"""Greedy answers by llama.cpp, in an environment with llama-cpp-python: llama_cpp_peer.py GGUF THREADS FLASH.

Each line of input has prompts, a token limit and stop tokens. Each of output has the seconds and answers.
"""

import json
import sys
import time
from typing import Any

import llama_cpp as api
import numpy as np

_BATCH, _ROOM = 2048, 320  # the tokens of one call of llama_decode, and the cache of one sequence


def answer(
    model: Any, context: Any, prompts: list[list[int]], most: int, stops: list[int]
) -> list[list[int]]:
    size, batch = (
        api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)),
        api.llama_batch_init(_BATCH, 0, 1),
    )
    answers: list[list[int]] = [[] for _ in prompts]
    unread = [
        (row, at, token, at == len(ids) - 1)
        for row, ids in enumerate(prompts)
        for at, token in enumerate(ids)
    ]
    while unread:
        now, unread = unread[:_BATCH], unread[_BATCH:]
        batch.n_tokens = len(now)
        for slot, (row, at, token, is_last) in enumerate(now):
            batch.token[slot], batch.pos[slot], batch.logits[slot] = token, at, is_last
            batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, row
        if api.llama_decode(context, batch):
            sys.exit("llama_decode failed")
        for slot, (row, at, _, is_last) in enumerate(now):
            if is_last:
                token = int(np.ctypeslib.as_array(api.llama_get_logits_ith(context, slot), (size,)).argmax())
                answers[row].append(token)
                if token not in stops and len(answers[row]) < most:
                    unread.append((row, at + 1, token, True))
        unread.sort()
    api.llama_batch_free(batch)
    return answers


def main(file: str, threads: str, flash: str) -> None:
    api.llama_backend_init()
    model = api.llama_model_load_from_file(file.encode(), api.llama_model_default_params())
    contexts: dict[int, Any] = {}
    for line in sys.stdin:
        prompts, most, stops = json.loads(line)
        if len(prompts) not in contexts:
            options = api.llama_context_default_params()
            options.n_ctx, options.n_batch, options.n_seq_max = _ROOM * len(prompts), _BATCH, len(prompts)
            options.n_threads = options.n_threads_batch = int(threads)
            options.flash_attn_type = int(flash)
            contexts[len(prompts)] = api.llama_init_from_model(model, options)
        api.llama_memory_clear(api.llama_get_memory(contexts[len(prompts)]), False)
        began = time.perf_counter()
        answers = answer(model, contexts[len(prompts)], prompts, most, stops)
        print(json.dumps([time.perf_counter() - began, answers]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
