"""One step of a Trainer with an adapter, beside the same step in plain transformers and peft."""

from peft import PeftModel

from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import Trainer
from runs import nested


def step_in_hp(config, chats, out, updates=1):
    """An update moves B off zero. Return the loss and the gradients at the weights that are exported."""
    trainer = Trainer(nested({k: v for k, v in config.items() if k not in ("output_dir", "data.source")}))
    samples = trainer.encode([{"messages": chat} for chat in chats])
    for _ in range(updates):
        trainer.forward_backward(samples[:3])
        trainer.optimizer_step()
    trainer.export(out)
    loss, parameters = trainer.forward_backward(samples).loss, trainer.module.parameters
    gradients = {name: parameters.gather(name, gradient=True) for name in parameters.shapes}
    adapter = trainer.module.model.adapter
    held = sum(parameter.nbytes for parameter in trainer.module.model.parameters() if parameter.ndim)
    return loss, adapter._peft_factors(gradients) if adapter else gradients, held


def step_on(ranks, config, *arguments):
    # With offloading, a Trainer opens a process group, which must not outlast the test.
    if ranks == 1 and not config.get("fsdp_config.cpu_offload"):
        return step_in_hp(config, *arguments)
    return run_ranks(ranks, step_in_hp, config, *arguments)[0]


def assert_same_step(found, base, adapter, chats, tolerance=1e-4):
    """Return peft's model."""
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True)
    loss = oracle.mean_loss(model, oracle.as_documents(chats))
    loss.backward()
    assert abs(found[0] - loss.item()) < tolerance / 10 * loss.item()
    expected = {
        name.removeprefix("base_model.model.").replace(".default.", "."): parameter.grad
        for name, parameter in model.named_parameters()
        if ".lora_" in name
    }
    assert found[1].keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[1][name] - gradient).norm() < tolerance * gradient.norm(), name
    return model
