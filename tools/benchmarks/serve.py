"""`serve` under 64 clients, against `Trainer.sample`. tools/benchmarks/README.md gives the method.

uv run python tools/benchmarks/serve.py GSM8K.jsonl [--minutes 10] [--precision bf16]
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import psutil

from hp_mesh import choose_device
from hp_trainer import Trainer

MODEL, HOST, CLIENTS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "127.0.0.1", 64, 64
LEAST_RATIO, MOST_GROWTH, SECONDS_FOR_AN_ANSWER = 0.85, 0.05, 300
KINDS = {"whole": 45, "streamed": 45, "leaves": 4, "bad": 6}  # in a hundred requests
FAULTS = [{"temperature": -1}, {"messages": []}, {"n": "two"}, {"top_k": 5}]
Chat = list[dict[str, str]]


def chats_of(file: Path) -> Iterator[Chat]:
    """Each begins with a number of its own, so that no cache has more of it than the system prompt."""
    questions = [json.loads(line)["question"] for line in file.read_bytes().splitlines()]
    for number, question in zip(count(100_000), cycle(questions)):
        yield [{"role": "user", "content": f"{str(number)[::-1]}. {question}"}]


def sampling_rates(trainer: Trainer, chats: Iterator[Chat], rounds: int) -> list[float]:
    rates = []
    for _ in range(rounds):
        began, found = time.perf_counter(), trainer.sample([*islice(chats, CLIENTS)], 1, TOKENS, 0.0)
        rates.append(sum(len(one.token_ids) for (one,) in found) / (time.perf_counter() - began))
    return rates


class Load:
    """The clients, and what became of their requests. They are raw sockets, since they share the cores."""

    def __init__(self, port: int, chats: Iterator[Chat]) -> None:
        self._port, self._chats, self._draw = port, chats, random.Random(0)
        self.tokens, self.done, self.failures = 0, Counter[str](), list[str]()

    async def run(self, seconds: float) -> float:
        """Start requests for so long, and return the rate up to the last answer."""
        began, before = time.perf_counter(), self.tokens

        async def client() -> None:
            while time.perf_counter() < began + seconds:
                (kind,) = self._draw.choices([*KINDS], [*KINDS.values()])
                try:
                    await asyncio.wait_for(self._ask(kind), SECONDS_FOR_AN_ANSWER)
                    self.done[kind] += 1
                except (OSError, EOFError, ValueError, LookupError) as error:
                    self.failures.append(f"{kind}: {error!r:.300}")

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return (self.tokens - before) / (time.perf_counter() - began)

    async def _ask(self, kind: str) -> None:
        body: dict[str, Any] = {"messages": next(self._chats), "max_tokens": TOKENS, "temperature": 0}
        if kind in ("streamed", "leaves"):
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        text = json.dumps(body | self._draw.choice(FAULTS) if kind == "bad" else body)
        head = f"Host: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
        reader, writer = await asyncio.open_connection(HOST, self._port)
        try:
            writer.write(
                f"POST /v1/chat/completions HTTP/1.1\r\nConnection: close\r\n{head}\r\n\r\n{text}".encode()
            )
            if kind == "leaves":
                await reader.readuntil(b"data: ")
                return
            reply = await reader.read()
        finally:
            writer.close()
        if not reply.startswith(b"HTTP/1.1 400" if kind == "bad" else b"HTTP/1.1 200"):
            raise ValueError(reply)
        if kind == "streamed":
            *_, last, usage = map(json.loads, re.findall(rb"^data: (\{.*)$", reply, re.M))
        else:
            last = usage = json.loads(reply.partition(b"\r\n\r\n")[2])
        if not (last["error"]["message"] if kind == "bad" else last["choices"][0]["finish_reason"]):
            raise ValueError(reply)
        self.tokens += 0 if kind == "bad" else usage["usage"]["completion_tokens"]


async def measure(load: Load, server: psutil.Process, seconds: float) -> tuple[float, list[int]]:
    """Return the server's rate, and its resident memory at twenty times."""
    await load.run(0.5)  # Each side runs once before it is timed.
    running, sizes = asyncio.ensure_future(load.run(seconds)), list[int]()
    for number in range(1, 21):
        await asyncio.sleep(seconds / 20)
        sizes.append(server.memory_info().rss)
        print(
            f"{number * seconds / 20:5.0f} s  {sizes[-1] / 2**20:6.0f} MB  {load.done.total()} requests",
            flush=True,
        )
    return await running, sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3, help="of Trainer.sample, before and again after")
    parser.add_argument("--precision", default="bf16" if choose_device().fast_bf16 else "fp32")
    options = parser.parse_args()
    chats = chats_of(options.data)
    trainer = Trainer({"model": {"name_or_path": MODEL}, "training": {"precision": options.precision}})
    rates = sampling_rates(trainer, chats, 1 + options.rounds)[1:]
    words = ["serve", MODEL, "--host", HOST, "--port", "0", f"training.precision={options.precision}"]
    command, without_key = [sys.executable, "-m", "hp_text_sft", *words], os.environ | {"HP_SERVE_KEY": ""}
    with subprocess.Popen(command, env=without_key, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (port := re.search(r":(\d+)/v1", server.stdout.readline())):
                raise SystemExit("the server did not start")
            load = Load(int(port[1]), chats)
            rate, sizes = asyncio.run(measure(load, psutil.Process(server.pid), 60 * options.minutes))
        finally:
            server.terminate()
    rates += sampling_rates(trainer, chats, options.rounds)
    ratio, growth = rate / statistics.median(rates), max(sizes[10:]) / max(sizes[:5]) - 1
    print(f"requests: {dict(load.done)}, and {len(load.failures)} failed", *load.failures[:5], sep="\n  ")
    print(f"memory: {growth:+.1%} from the first quarter's peak to the second half's")
    print(f"Trainer.sample in {options.precision}: {', '.join(f'{one:.0f}' for one in rates)} tokens/s")
    print(f"serve: {rate:.0f} tokens/s, {ratio:.2f} times the median")
    if load.failures or growth > MOST_GROWTH or ratio < LEAST_RATIO:
        raise SystemExit(
            f"failed: it needs no failure, at most {MOST_GROWTH:+.0%} and at least {LEAST_RATIO} times"
        )


if __name__ == "__main__":
    main()
