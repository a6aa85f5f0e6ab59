"""`serve`: a model behind OpenAI's API, prompted as it was trained."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn

from hp_base import note, say
from hp_eval.served_format import ServedFormat
from hp_models import AttachedAdapter
from hp_sampling.server import Adapters, Dispatcher, Listener, Preparer, ServedModel, hosting, make_app
from hp_trainer.app import App
from hp_trainer.inference.generator import Generator, open_target

_MOST_BYTES_OF_TEXT, _MOST_BYTES_WITH_IMAGES = 4 << 20, 32 << 20


def serve(
    app: App,
    name: str,
    settings: Sequence[str],
    listener: Listener,
    max_queue: int,
    adapter_root: Path | None,
) -> NoReturn:
    """Answer requests until a signal comes. The engine runs on this thread."""
    with serving(app, name, settings, listener, max_queue, adapter_root) as dispatcher:
        say(f"Serving {name} at {listener.url}/v1")
        dispatcher.run()


@contextmanager
def serving(
    app: App,
    name: str,
    settings: Sequence[str],
    listener: Listener,
    max_queue: int,
    adapter_root: Path | None = None,
) -> Iterator[Dispatcher]:
    """Load a model and take requests for it. They are answered as the caller steps the dispatcher.

    With `adapter_root`, it samples for training runs, which may load the adapters under that folder.
    """
    target = open_target(name, settings, app.schema, None)
    generator, keys, data = Generator(target, app), target.config.generation, target.config.data
    # What a run's data was allowed to read says nothing of what a request may.
    has_root = data.media_root and "data.media_root" in target.asked
    chat_format = ServedFormat(
        generator.prompt_format,
        fetch_urls=data.fetch_urls and "data.fetch_urls" in target.asked,
        media_root=Path(str(data.media_root)).expanduser().resolve() if has_root else None,
    )
    model = ServedModel(
        Path(name).resolve().name if Path(name).is_dir() else name,
        chat_format,
        context=int(generator.context) if math.isfinite(generator.context) else None,
        max_new_tokens=keys.max_new_tokens,
        temperature=keys.temperature or 0,
        top_p=keys.top_p,
        max_body_bytes=_MOST_BYTES_WITH_IMAGES if generator.preprocessor.media else _MOST_BYTES_OF_TEXT,
        labels=generator.labels,
        is_sampler=adapter_root is not None,
    )
    engine = generator.sampler
    engine.reserve()
    if engine.unbatched:
        note(f"requests are answered one at a time: {engine.unbatched}")
    dispatcher = Dispatcher(engine, max_queue)
    read = partial(AttachedAdapter, engine.model)
    adapters = Adapters(model.name, adapter_root, read) if adapter_root else None
    with hosting(make_app(dispatcher, Preparer(engine, model), listener, adapters), listener):
        yield dispatcher
