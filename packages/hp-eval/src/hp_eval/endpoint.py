"""Answers from a server with OpenAI's chat API."""

import base64
import io
import json
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from hp_base import InputError, TrainingError, note
from hp_data import MediaReader, Message, Record, as_parts
from hp_eval.questions import Question
from hp_sampling import ChatClient, Completion, ServerError

_AT_ONCE = 4


class Endpoint:
    """It sends each question as turns. `sampling` has the requests' `temperature` and `top_p`."""

    def __init__(self, client: ChatClient, **sampling: float) -> None:
        self._client, self._sampling = client, sampling

    def complete(
        self,
        questions: Sequence[Question],
        on_completion: Callable[[int, Completion], object],
        max_new_tokens: int,
    ) -> None:
        """Ask every question, and hand on each answer with its index as it comes."""
        if record := next((q.record for q in questions if not q.record.prompt or q.record.prefill), None):
            raise InputError(
                f"{record.origin}: a server takes whole turns, and no token ids or start of an answer.\n"
                "Give conversations, or leave --endpoint out."
            )

        def ask(at: int) -> tuple[int, Completion]:
            return at, self._complete(questions[at], max_new_tokens)

        # This pool's threads are daemons, so a request that hangs does not keep the process alive.
        with ThreadPool(_AT_ONCE) as pool:
            for at, completion in pool.imap_unordered(ask, range(len(questions))):
                on_completion(at, completion)
        if refused := self._client.refused_sampling:
            note(f"the server refuses {' and '.join(refused)}, so it sampled as it does by default")

    def _complete(self, question: Question, max_new_tokens: int) -> Completion:
        record, form = question.record, question.prompt_format
        optional = {
            "tools": record.tools,
            "chat_template_kwargs": {**form.variables, **record.template_kwargs},
        }
        parameters = self._sampling | {key: value for key, value in optional.items() if value}
        messages = [_message(turn, record, form.settings.media) for turn in record.prompt]
        try:
            text, reason = self._client.complete(messages, max_new_tokens, **parameters)
        except ServerError as error:
            raise TrainingError(f"{question.place}: {error}") from None
        ids = form.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return Completion(text, ids, [], reason, list(question.prompt.token_ids))


def _data_url(image: bytes) -> str:
    from PIL import Image  # the `images` extra, which an app that takes media has

    kind = Image.open(io.BytesIO(image)).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(image).decode()}"


def _message(turn: Message, record: Record, reader: MediaReader | None) -> dict[str, Any]:
    message = turn.for_template()
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if turn.media and reader:
        attachments = (reader.describe(medium, record.origin)[1] for medium in turn.media)
        parts: list[dict[str, Any]] = []
        for part in as_parts(turn.content):
            if part["type"] == "video":
                raise InputError(f"{record.origin}: OpenAI's chat API takes no video.\nLeave --endpoint out.")
            if part["type"] == "image":
                image = next(attachments)
                data = Path(image.path).read_bytes() if image.path else base64.b64decode(image.data or "")
                part = {"type": "image_url", "image_url": {"url": _data_url(data)}}  # type: ignore[dict-item]
            parts.append(part)
        message["content"] = parts
    return message
