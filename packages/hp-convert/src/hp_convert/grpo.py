"""GRPO's rewards and loss, as TRL and the tools that build on it name them."""

from collections.abc import Mapping

from hp_convert.conversion import Conversion


def apply_rules(c: Conversion) -> None:
    prefix = "trl." if "trl" in c.table.sections else ""
    _rewards(c, f"{prefix}reward_funcs")
    _loss(c, f"{prefix}loss_type", f"{prefix}importance_sampling_level")
    scale = f"{prefix}scale_rewards"
    is_scaled = c.raw(scale) not in ("none", False)
    if c.raw(scale) in ("batch", "gdpo") or is_scaled == (c.value("grpo.loss") == "dr_grpo"):
        c.refuse(
            scale,
            "hp scales advantages by the group, and not at all under dr_grpo.\n"
            "Set it to none with loss_type: dr_grpo, and else to group.",
        )


def updates_per_step(c: Conversion) -> int:
    """Return how many of the tool's steps make one of hp's."""
    return max(1, int(float(c.value("grpo.updates_per_step") or 1)))


def _rewards(c: Conversion, key: str) -> None:
    """In the table's `rewards`, a tool's name has hp's function, or null if there is none."""
    known: Mapping[str, str | None] = c.table.lists["rewards"]
    names = {name: known.get(name) or ":".join(name.rsplit(".", 1)) for name in c.names(key)}
    lacking = [name for name, function in names.items() if not known.get(name) and ":" not in function]
    if lacking or not names:
        c.refuse(
            key,
            f"hp has no reward {', '.join(lacking) or 'by default'}, and imports any that is not its own.\n"
            "Put each in a module, as a function with TRL's signature and with its settings filled in, and "
            "name it here as module.function.",
        )
    c.set("grpo.rewards", [names[name] for name in c.names(key)], key)
    if "number_match" in names.values():
        c.note("number_match is hp's own judge of mathematics, which also builds on Math-Verify.", key)
    if any(":" in function for function in names.values()):
        c.note(
            "train imports each module:function, so it must be installed or in the working directory.",
            key,
        )


def _loss(c: Conversion, key: str, level: str) -> None:
    """Choose the loss with the tool's gradient. In a step's only update, every probability ratio is 1."""
    loss, by_sequence = ",".join(c.names(key)), c.raw(level) == "sequence"
    if c.raw(level) not in (None, "token", "sequence"):
        c.refuse(level, "hp has a ratio for each token or for each completion.\nUse token or sequence.")
    if by_sequence and not loss:
        c.note("hp's gspo weighs each completion alike, as loss_type: grpo does and dapo does not.", level)
    # hp's gspo is the one loss that takes the mean of each completion's tokens first.
    averages_completions = loss == "grpo" or (by_sequence and not loss)
    if updates_per_step(c) > 1 and by_sequence != averages_completions:
        c.refuse(
            key,
            "with several updates a step, hp has dapo and dr_grpo with a ratio for each token, "
            "and grpo with importance_sampling_level: sequence.\nChoose one, or set num_iterations: 1.",
        )
    elif averages_completions:
        c.set("grpo.loss", "gspo", key, level)
        # hp's gspo has bounds of its own by default.
        c.set("grpo.epsilon_high", c.value("grpo.epsilon_high") or c.value("grpo.epsilon"))
        if not by_sequence:
            c.note("With one update a step, hp's gspo has the gradient of this loss.", key)
