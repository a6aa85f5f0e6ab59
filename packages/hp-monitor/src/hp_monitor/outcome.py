"""The report's outcome: the findings, the scores before and after, and answers side by side."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from hp_monitor.verdict import Verdict

STYLE = """
.finding { border-left: .3em solid #a16207; margin: .5em 0; padding: .1em .8em }
.finding.good { border-color: #059669 } .finding.bad { border-color: #dc2626 }
.finding:first-of-type b { font-size: 1.25em } .next { margin: .5em 0; padding: 0 1.1em }
.standings td { white-space: nowrap } .standings tr:nth-child(2) { font-weight: 600 }
.score { display: grid; grid-template-columns: 3.2em 1fr 9.5em; gap: 0 .6em; align-items: center }
.score b { grid-column: 1 / -1; margin-top: .35em; overflow-wrap: anywhere } small { opacity: .7 }
.bar { background: #8882; height: .7em; position: relative } .bar i { height: 100%; position: absolute }
.bar .before { background: #94a3b8 } .bar .after { background: #2563eb }
.bar .interval { background: currentColor; height: 1px; top: 50% }
.example { border-top: 1px solid #8884; display: grid; gap: .3em 1.2em; padding: .5em 0;
  grid-template-columns: repeat(auto-fit, minmax(min(14em, 100%), 1fr)) }
.example p { margin: 0; max-height: 9em; overflow: auto; overflow-wrap: anywhere; white-space: pre-wrap }
.example img { margin: 0 .3em .3em 0; max-height: 9em; max-width: 100% }
.episode p { border-left: .2em solid #8886; margin: .4em 0; max-height: 12em; overflow: auto; padding: 0 .6em;
  overflow-wrap: anywhere; white-space: pre-wrap } .episode .own { border-color: #2563eb; margin-left: 1em }
"""
_BARS = {"before": ("base", "base_low", "base_high"), "after": ("value", "low", "high")}
_COLUMNS = {"prompt": "prompt", "reference": "reference", "base": "before", "answer": "after"}
_SHOWN, _LONGEST = 3, 2000
_TAIL_BYTES = 1 << 24


class Comparison(NamedTuple):
    """Several runs' scores on the same records. The `rows` are a header and then the runs, the best first."""

    verdict: tuple[str, str]  # a headline, and its evidence
    heading: str
    rows: Sequence[Sequence[str]]
    is_clear: bool

    @property
    def html(self) -> str:
        headline, evidence = map(escape, self.verdict)
        return (
            f'<p class="finding {"good" if self.is_clear else "open"}"><b>{headline}</b> {evidence}</p>'
            f"<h2>{escape(self.heading)}</h2>{table(self.rows, 'table standings')}"
        )


def table(rows: Sequence[Sequence[str]], classes: str = "table") -> str:
    """Return a table whose first row is its header."""
    head = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows[1:])
    return f'<div class="{classes}"><table><tr>{head}</tr>{body}</table></div>'


def read_scores(folder: Path) -> dict[str, Any]:
    """Return a run's eval/scores.json, or nothing if it is absent, somebody else's or of a later format."""
    try:
        summary = dict(json.loads((folder / "eval" / "scores.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    return summary if summary.get("format_version") == 1 and "examples" in summary else {}


def best_and_worst(folder: Path) -> list[dict[str, Any]]:
    """Return the best and the worst of the last scored completions in rollouts.jsonl, if there is one."""
    lines = []
    with suppress(OSError), (folder / "rollouts.jsonl").open("rb") as file:
        file.seek(max(file.seek(0, 2) - _TAIL_BYTES, 0))
        for text in file:
            with suppress(ValueError, KeyError, TypeError):
                line = json.loads(text)
                found = {"step": int(line["step"]), "record": line["record"], "reward": float(line["reward"])}
                ending = {key: line.get(key) for key in ("finish_reason", "messages")}
                lines.append(found | ending | {"completion": line["text"][:_LONGEST]})
    # A late step may be solved throughout, and so the worst come from several.
    recent = [one for one in lines if one["step"] > lines[-1]["step"] - 5]
    recent.sort(key=lambda one: -one["reward"])
    best, worst = recent[:_SHOWN], recent[_SHOWN:][-_SHOWN:]
    return [{"kind": kind} | one for kind, some in (("best", best), ("worst", worst)) for one in some]


def episodes_html(episodes: Sequence[Mapping[str, Any]]) -> str:
    """Return those of `best_and_worst` as conversations."""
    parts = []
    for one in episodes:
        turns = "".join(map(_turn_html, one["messages"]))
        about = f"{one['kind']}: reward {one['reward']:.3g}, step {one['step']:,}, record {one['record']}"
        parts.append(f'<section class="episode"><b>{escape(about)}</b>{turns}</section>')
    return f"<h2>The best and the worst recent episodes</h2><main>{''.join(parts)}</main>" if parts else ""


def _turn_html(turn: Mapping[str, Any]) -> str:
    calls = (call["function"] for call in turn.get("tool_calls") or ())
    written = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    parts: dict[str, list[Any]] = {
        "i": [turn.get("reasoning_content")],
        "span": [turn.get("content")],
        "code": written,
    }
    body = "\n".join(
        f"<{tag}>{escape(str(text)[:_LONGEST])}</{tag}>"
        for tag, texts in parts.items()
        for text in texts
        if text
    )
    own = ' class="own"' if turn["role"] == "assistant" else ""
    return f"<p{own}><small>{escape(turn['role'])}</small>\n{body}</p>"


def verdict_html(verdict: Verdict | None) -> str:
    if not verdict:
        return ""
    each = (
        f'<p class="finding {one.kind}"><b>{escape(one.headline)}</b> {escape(one.detail)}</p>\n'
        for one in verdict.findings
    )
    return f'<div>{"".join(each)}<p class="next"><b>Next:</b> {escape(verdict.next_step)}</p></div>'


def scores_html(summary: Mapping[str, Any]) -> str:
    """Return a bar for each score, with its interval as a line."""
    parts = []
    for name, found in summary["scores"].items():
        known = [value for key, value in found.items() if value is not None and key != "records"]
        least, most = min([0, *known]), max([1, *known])
        parts.append(f"<b>{escape(name)}</b>")
        for label, keys in _BARS.items():
            if found.get(keys[0]) is not None:
                value, low, high = (found[key] for key in keys)
                end, start, stop = ((number - least) / (most - least) for number in (value, low, high))
                parts.append(
                    f'<small>{label}</small><div class="bar"><i class="{label}" style="width:{end:.1%}"></i>'
                    f'<i class="interval" style="left:{start:.1%};width:{stop - start:.1%}"></i></div>'
                    f"<span>{value:.2f} <small>{low:.2f} to {high:.2f}</small></span>"
                )
    step = f" at step {summary['step']:,}" if summary["step"] is not None else ""
    what = "Recall of training records" if summary.get("held_out") is False else "Scores"
    return f'<h2>{what}{step}, with 95% intervals</h2><div class="score">{"".join(parts)}</div>'


def examples_html(summary: Mapping[str, Any]) -> str:
    rows = []
    for example in summary["examples"]:
        scores = ", ".join(f"{name} {v:.2g}" for name, v in example["scores"].items() if v is not None)
        cells = (
            f"<div><small>{label}{escape(f': {scores}') if key == 'answer' else ''}</small>"
            f"<p>{escape(example[key])}</p></div>"
            for key, label in _COLUMNS.items()
            if example[key] is not None
        )
        images = "".join(
            f'<img alt="an image of the prompt" src="data:image/jpeg;base64,{escape(one)}">'
            for one in example.get("images", ())
        )
        rows.append(f'<div class="example">{images and f"<div>{images}</div>"}{"".join(cells)}</div>')
    return f"<h2>Answers, from the worst to the best</h2>{''.join(rows)}"
