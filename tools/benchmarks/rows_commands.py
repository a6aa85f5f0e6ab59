"""The scoreboard's rows for whole commands, from the process's start to its end."""

import json
import os
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

from contests import Bench, Contest, Row
from hp_testkit.tiny import tiny_tokenizer
from jobs import Run, python, timed
from llama_8b import CONFIG, QLORA
from rows_sft import ALPACA

_HP, _SCRIPT = ("-m", "hp_text_sft"), "a plain script"
_PLAIN = """
import json, sys
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
"""
_TOKENIZES = f"""{_PLAIN}
for record in json.load(open(sys.argv[2])):
    tokenizer.apply_chat_template(record["messages"])
"""
_ANSWERS = f"""{_PLAIN}
from transformers import AutoModelForCausalLM
model, tokenizer.padding_side = AutoModelForCausalLM.from_pretrained(sys.argv[1]), "left"
chats = [record["messages"][:1] for record in json.load(open(sys.argv[2]))]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
print(tokenizer.batch_decode(model.generate(**inputs, do_sample=False, max_new_tokens=int(sys.argv[3]))))
"""
_SAVES = f"""{_PLAIN}
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[2])
"""
_GOES_ON = f"""{_PLAIN}
import os, torch
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
if os.path.exists(sys.argv[3]):
    for part, state in zip((model, optimizer), torch.load(sys.argv[3])):
        part.load_state_dict(state)
chat = json.load(open(sys.argv[2]))[0]["messages"]
ids = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids
model(ids, labels=ids).loss.backward()
optimizer.step()
torch.save((model.state_dict(), optimizer.state_dict()), sys.argv[3])
"""
_NEW_TOKENS, _RECORDS, _PLANNED_TOKENS = 16, 16, 10_000


def _chats(bench: Bench, count: int) -> Path:
    def turns(record: dict[str, str]) -> list[dict[str, str]]:
        question = f"{record['instruction']}\n{record['input']}".strip()
        return [{"role": "user", "content": question}, {"role": "assistant", "content": record["output"]}]

    return bench.write({"messages": turns(record)} for record in bench.draw(ALPACA, count))


def _contest(bench: Bench, ours: tuple[object, ...], plain: tuple[object, ...] = ()) -> Contest:
    peers = {_SCRIPT: partial(timed, 1, "-c", *plain)} if plain else {}
    return Contest(partial(timed, bench.scale, *_HP, *ours), peers, in_seconds=True)


def _data(bench: Bench) -> Contest:
    data = _chats(bench, _RECORDS * bench.scale)
    contest = _contest(
        bench, ("data", "--model", bench.model, "--data", data), (_TOKENIZES, bench.model, data)
    )

    def uncached() -> Run:
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, HP_CACHE=cache):
            return contest.ours()

    return Contest(uncached, contest.peers, in_seconds=True)


def _chat(bench: Bench) -> Contest:
    data, tokens = _chats(bench, 1), _NEW_TOKENS * bench.scale
    prompt = json.loads(data.read_text())[0]["messages"][0]["content"]
    ours = ("chat", bench.model, f"--prompt={prompt}", "--max-new-tokens", tokens)
    return _contest(bench, ours, (_ANSWERS, bench.model, data, tokens))


def _eval(bench: Bench) -> Contest:
    data, tokens = _chats(bench, _RECORDS * bench.scale), 4 * _NEW_TOKENS
    ours = ("eval", bench.model, "--data", data, f"generation.max_new_tokens={tokens}")
    return _contest(bench, ours, (_ANSWERS, bench.model, data, tokens))


def _plan(bench: Bench) -> Contest:
    """QLoRA of an 8B model in 24 GB."""
    CONFIG.save_pretrained(model := bench.scratch / "model")
    tiny_tokenizer().save_pretrained(model)
    ids = random.Random(bench.seed).choices(range(CONFIG.vocab_size), k=_PLANNED_TOKENS * bench.scale)
    data = bench.write([{"prompt_ids": ids[:1], "completion_ids": ids[1:]}])
    flags = ("--model", model, "--data", data, "--device-memory", "24GB")
    return _contest(bench, ("plan", *flags, f"data.max_seq_len={len(ids)}", *QLORA))


def _trained(bench: Bench) -> tuple[object, ...]:
    """Take one step and save it. Return the command that goes on."""
    data = _chats(bench, _RECORDS * bench.scale)
    flags = ("--model", bench.model, "--data", data, "--out", bench.scratch / "run")
    keys = ("training.global_batch_size=1", "data.eval_fraction=0", "checkpoint.export=false")
    python(*_HP, "train", *flags, *keys, "training.train_iters=1")
    return *_HP, "train", *flags, *keys


def _resume(bench: Bench) -> Contest:
    """It loads a checkpoint, trains on one record, and saves."""
    command, steps = _trained(bench), iter(range(2, _RECORDS))
    plain = partial(
        timed, 1, "-c", _GOES_ON, bench.model, bench.scratch / "records.json", bench.scratch / "state"
    )
    plain()
    return Contest(
        lambda: timed(bench.scale, *command, f"training.train_iters={next(steps)}"),
        {_SCRIPT: plain},
        in_seconds=True,
    )


def _export(bench: Bench) -> Contest:
    _trained(bench)

    def ours() -> Run:
        shutil.rmtree(to := bench.scratch / "export", ignore_errors=True)
        return timed(bench.scale, *_HP, "export", bench.scratch / "run", "--to", to)

    plain = partial(timed, 1, "-c", _SAVES, bench.model, bench.scratch / "saved")
    return Contest(ours, {_SCRIPT: plain}, in_seconds=True)


ROWS: dict[str, Row] = {
    "data": _data,
    "chat": _chat,
    "eval": _eval,
    "plan": _plan,
    "resume": _resume,
    "export": _export,
}
