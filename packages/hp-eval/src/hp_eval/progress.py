"""Shows how far generation has come: as a bar where one can be drawn, and else as a line now and then."""

import sys
import threading
import time
from typing import Self

from tqdm import tqdm

from hp_base import shows_bars

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 15.0  # seconds between lines


class ProgressMeter:
    """It counts answers and tokens. A whole batch may end at once, so the answers alone can stand still."""

    def __init__(self, who: str, total: int) -> None:
        self._who, self._total, self._answers, self._tokens = who, total, 0, 0
        self._began, self._done = time.monotonic(), threading.Event()
        self._bar = tqdm(
            desc=who, total=total, unit=" answers", leave=False, disable=not shows_bars(sys.stderr)
        )
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._bar.close()

    def add_token(self, *_: object) -> None:
        self._tokens += 1

    def add_answer(self, *_: object) -> None:
        self._answers += 1
        self._bar.update()

    def _show(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            tokens = f", {self._tokens:,} tokens" if self._tokens else ""
            if self._bar.disable:
                print(
                    f"{self._who}: {self._answers:,} of {self._total:,} answers ready{tokens}{self._times()}",
                    file=sys.stderr,
                    flush=True,
                )
            else:
                self._bar.set_postfix_str(tokens.removeprefix(", "))
            if self._done.wait(pause if self._bar.disable else 1):
                return
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _times(self) -> str:
        spent = time.monotonic() - self._began
        done = self._answers / max(self._total, 1)
        # The first answers to end are the shortest, and say little about the rest.
        is_telling = done >= 0.25 or self._answers >= 200
        left = f", about {spent * (1 / done - 1):,.0f} s left" if is_telling else ""
        return f" in {spent:,.0f} s{left}" if spent >= 1 else ""
