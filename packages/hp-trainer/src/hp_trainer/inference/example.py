"""An example's held-out prompt, answered before and after its training."""

from hp_base import say
from hp_trainer.app import App, Example
from hp_trainer.config.reading import overridden
from hp_trainer.inference.generator import Generator
from hp_trainer.inference.target import Target
from hp_trainer.run.prepare import RunSpec


def show_before_and_after(example: Example, app: App, run: RunSpec) -> None:
    source = run.data.preprocessor.source
    images = [str(example.folder / example.image)] if example.image else []
    print("\nA prompt that training never saw:", *images, example.prompt, sep="\n  ")
    folders = {"Before": source.folder, "After": run.folder.model}
    if run.config.model.from_scratch or not source.tokenizer.chat_template:
        del folders["Before"]
    config = overridden(
        run.config, {"generation.max_new_tokens": 64, "training.device": run.device.torch.type}
    )
    for label, folder in folders.items():
        generator = Generator(Target(str(folder), config, None, frozenset({"training.device"})), app)
        answer = generator.answer(generator.opening(str(example.prompt), images)).text
        say(f"{label}:\n  " + answer.strip().replace("\n", "\n  "))
    print()
