"""The last layer's MLP, computed only for the tokens that predict a target. No other reads its result."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def narrow_last_mlp(block: nn.Module, tokenwise: Sequence[nn.Module]) -> None:
    """Hook the block, if its MLP is one of the `tokenwise` modules."""
    children = dict(block.named_children())
    if "self_attn" in children and children.get("mlp") in tokenwise:
        narrowing = _Narrowing()
        children["self_attn"].register_forward_pre_hook(narrowing.read_rows, with_kwargs=True)
        children["mlp"].register_forward_pre_hook(narrowing.select)
        children["mlp"].register_forward_hook(narrowing.put_back)


class _Narrowing:
    """The rows come with the attention's arguments, so a recomputation has its own micro-batch's."""

    def __init__(self) -> None:
        self._wanted: Tensor | None = None  # only between the attention and the MLP
        self._selected: tuple[Tensor, int] | None = None

    def read_rows(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._wanted = getattr(kwargs.get("hp_documents"), "predicting", None)

    def select(self, _: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        rows, self._wanted, self._selected = self._wanted, None, None
        if rows is None or len(args) != 1 or rows.shape[0] == 0:
            return None
        self._selected = rows, args[0].shape[-2]
        return args[0].index_select(-2, rows)

    def put_back(self, _: nn.Module, __: Any, out: Tensor) -> Tensor:
        if self._selected is None:
            return out
        rows, tokens = self._selected
        return out.new_zeros(*out.shape[:-2], tokens, out.shape[-1]).index_copy(-2, rows, out)
