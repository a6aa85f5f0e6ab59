"""The reference: one step in plain transformers and torch, a document at a time. It shares no fast path."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from hp_models.forward.objective import Objective
from hp_parallel import replace_forward

# Token ids, the weight of predicting each, and what makes the model's arguments of them.
Document = tuple[Tensor, Tensor, Callable[[], dict[str, Tensor]]]
Routes = Mapping[tuple[bytes, str], Tensor]  # by a document's ids and an MoE module: its tokens' experts
_NEAR_TIE, _ROWS_IN_FP64 = 1e-4, 256


class PlainStep:
    """One step of a plain transformers model.

    `model` has eager attention. `added` has the values of the parameters that it lacks, such as an adapter's.

    Attributes:
        gradients: The sum of the documents' gradients for each trained parameter, in fp32.
        own_routes: The experts that this model's routers chose, before they followed anyone.
        followed: The MoE modules whose routers were made to follow.
    """

    def __init__(
        self,
        model: Any,
        added: Mapping[str, Tensor],
        objective: Objective,
        *,
        lora_scale: float,
        tokens: Sequence[int],
        last_layer: str,
        routers: Mapping[str, str],
        sigmoid: bool,
    ) -> None:
        self._model, self._objective, self._routers, self._sigmoid = model.eval(), objective, routers, sigmoid
        self._added = {
            name: value.to(_dtype_of(name, model, last_layer), copy=True) for name, value in added.items()
        }
        self.parameters: dict[str, Tensor] = dict(model.named_parameters()) | self._added
        self.gradients, self.own_routes = dict[str, Tensor](), dict[tuple[bytes, str], Tensor]()
        self.followed, self.dtype = set[str](), model.get_input_embeddings().weight.dtype
        self.near_ties = self.misrouted = 0
        self._layers = [copy.deepcopy(model.get_submodule(last_layer)) for _ in range(objective.mtp_depth)]
        self._last_layer, self._seen = last_layer, dict[str, Any]()
        self._scale = lora_scale
        stacks: dict[str, list[str]] = {}
        for name, _, key in (name.partition(".lora_A.") for name in added if ".lora_A." in name):
            if key == "default.weight":
                model.get_submodule(name).register_forward_hook(partial(self._lora, name))
            else:
                stacks.setdefault(name, []).append(key)
        for name, keys in stacks.items():
            replace_forward(model.get_submodule(name), self._adapted_experts, name, keys)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._tokens = torch.tensor(tokens, dtype=torch.long)
        if "token_rows.embedding" in added:
            embedding.register_forward_hook(self._token_rows_in)
        tied = embedding.weight is head.weight
        if (rows := self._added.get("token_rows.embedding" if tied else "token_rows.head")) is not None:
            head.register_forward_hook(lambda _, x, out: out.index_add(-1, self._tokens, x[0] @ rows.T))

    def run(
        self, documents: Sequence[Document], routes: Routes, trained: Sequence[str], *, follow: bool = False
    ) -> float:
        """Add to the `gradients` of the `trained` parameters, and return the loss.

        Near-ties are broken as `routes` did. With `follow`, every token takes its experts from there.
        """
        self.track(trained)
        loss, total = self._objective, 0.0
        depths = range(self._objective.mtp_depth + 1)
        weight_at = [
            sum(float(weights[depth + 1 :].sum()) for _, weights, _ in documents) for depth in depths
        ]
        for ids, weights, arguments in documents:
            logits = self.logits((ids, weights, arguments), routes, follow)
            per_token = self.losses(logits, ids[1:], loss.label_smoothing)
            value = (per_token + loss.z_loss * logits.logsumexp(-1).square()) @ weights[1:] / weight_at[0]
            if loss.moe_balance_weight:
                value = value + loss.moe_balance_weight * self._balance() / len(documents)
            hidden = self._seen["hidden"]
            for depth in depths[1:]:
                with self._watching_routers(
                    self._mtp_routers(depth - 1) if follow else {}, ids, routes, follow
                ):
                    hidden = self._predict(depth - 1, hidden, ids.roll(-depth))
                ahead = self._logits_of(hidden, ids)[0, : -depth - 1].float()
                per_token = cross_entropy(ahead, ids[depth + 1 :])
                value = value + loss.mtp_weight / depths[-1] * per_token @ weights[depth + 1 :] / (
                    weight_at[depth] or 1
                )
            value.backward()
            total += value.item()
        return total

    def track(self, trained: Sequence[str]) -> None:
        """Let each backward pass add to the `gradients` of these parameters, and of no others."""
        for parameter in self.parameters.values():
            parameter.requires_grad_(False)
        for name in trained:
            parameter = self.parameters[name].requires_grad_()
            if name not in self.gradients:
                self.gradients[name] = torch.zeros(parameter.shape)
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self.gradients[name]))

    def logits(self, document: Document, routes: Routes, follow: bool) -> Tensor:
        """Return the logits that predict each of a document's tokens after the first, in fp32.

        A reward model's one logit is its score.
        """
        model, seen, (ids, _, arguments) = self._model, self._seen, document
        routers = {
            name: (model.get_submodule(router), model.get_submodule(f"{name}.experts"))
            for name, router in self._routers.items()
        }
        with ExitStack() as hooks:
            head = model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, x: seen.update(hidden=x[0])))
            decoder = model.get_decoder()
            hooks.enter_context(decoder.register_forward_hook(lambda _, __, out: seen.update(last=out[0])))
            if self._layers:
                layer = model.get_submodule(self._last_layer)
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, *call: seen.update(call=call), with_kwargs=True)
                )
            with self._watching_routers(routers, ids, routes, follow):
                logits: Tensor = model(**arguments(), use_cache=False).logits
        if "score.weight" in self._added:
            logits = F.linear(seen["last"], self._added["score.weight"])
        return logits[0, :-1].float()

    def losses(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return each row's cross-entropy, or minus its score."""
        return -logits[:, 0] if "score.weight" in self._added else cross_entropy(logits, targets, smoothing)

    def _mtp_routers(self, index: int) -> dict[str, tuple[nn.Module, nn.Module]]:
        layer, prefix = self._layers[index], f"{self._last_layer}."
        inner = {
            name.removeprefix(prefix): router.removeprefix(prefix)
            for name, router in self._routers.items()
            if name.startswith(prefix)
        }
        return {
            f"mtp.{index}.mtp_block.{name}": (
                layer.get_submodule(router),
                layer.get_submodule(f"{name}.experts"),
            )
            for name, router in inner.items()
        }

    @contextmanager
    def _watching_routers(
        self, routers: Mapping[str, tuple[nn.Module, nn.Module]], ids: Tensor, routes: Routes, follow: bool
    ) -> Iterator[None]:
        """Compare each MoE module's choices for one document with `routes`, given its router and experts."""
        with ExitStack() as hooks, _Ties(self, follow) as ties:
            for name, (router, experts) in routers.items():
                key = ids.numpy().tobytes(), name
                hooks.enter_context(
                    router.register_forward_pre_hook(partial(self._routing, name, routes.get(key), ties))
                )
                hooks.enter_context(experts.register_forward_pre_hook(partial(self._routed, key, ties)))
            yield

    def _routing(
        self, name: str, theirs: Tensor | None, ties: "_Ties", router: nn.Module, x: tuple[Tensor]
    ) -> None:
        self._seen[name], ties.theirs = (router, x[0].flatten(0, -2)), theirs
        ties.widths = {size for p in router.parameters() if p.ndim == 2 for size in p.shape}

    def _routed(self, key: tuple[bytes, str], ties: "_Ties", _: nn.Module, given: tuple[Tensor, ...]) -> None:
        self._seen[f"{key[1]} chose"] = chosen = next((t for t in given if not t.is_floating_point()), None)
        if ties.theirs is not None and chosen is not None:
            if ties.mine is not None:
                self.followed.add(key[1])
            # A prediction module's last tokens predict nothing, and see the next document's ids in a layout.
            if key[1] in self._routers:
                self.own_routes[key] = chosen.flatten(0, -2).long() if ties.mine is None else ties.mine
            self.misrouted += int(
                (chosen.flatten(0, -2).sort().values != ties.theirs.sort().values).any(-1).sum()
            )
        ties.theirs = ties.mine = None

    def _balance(self) -> Tensor:
        """Return the balance loss of DeepSeek-V3 (equations 17 to 20), averaged over the layers."""
        losses = []
        for name in self._routers:
            (router, x), chosen = self._seen[name], self._seen[f"{name} chose"]
            own = {key.rpartition(".")[2]: parameter for key, parameter in router.named_parameters()}
            logits = F.linear(x.to(own["weight"].dtype), own["weight"], own.get("bias")).float()
            scores = logits.sigmoid() if self._sigmoid else logits.softmax(-1)
            load = chosen.flatten().bincount(minlength=scores.shape[1]) * scores.shape[1] / chosen.numel()
            losses.append(load @ (scores / scores.sum(-1, keepdim=True)).mean(0))
        return torch.stack(losses).mean()

    def _predict(self, index: int, hidden: Tensor, ahead: Tensor) -> Tensor:
        """Run one multi-token prediction module of DeepSeek-V3 (equations 21 and 22)."""
        prefix = f"mtp.{index}."
        own = {
            name.removeprefix(prefix): value for name, value in self._added.items() if name.startswith(prefix)
        }
        eps = vars(self._model.config.get_text_config(decoder=True)).get("rms_norm_eps") or 1e-6

        def norm(name: str, x: Tensor) -> Tensor:
            scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
            return (x * scale).to(x.dtype) * own[f"{name}.weight"]

        embedded = self._model.get_input_embeddings()(ahead[None])
        joined = torch.cat([norm("enorm", embedded), norm("hnorm", hidden)], -1) @ own["eh_proj.weight"].T
        args, kwargs = self._seen["call"]
        args, kwargs = ((joined, *args[1:]), kwargs) if args else ((), kwargs | {"hidden_states": joined})
        layer, inner = self._layers[index], "mtp_block."
        values = {name.removeprefix(inner): value for name, value in own.items() if name.startswith(inner)}
        # A new layer's router has no learned bias.
        values |= {
            name: torch.zeros_like(b) for name, b in layer.named_buffers() if "score_correction" in name
        }
        out = torch.func.functional_call(layer, values, args, kwargs)
        return norm("post_norm", out if isinstance(out, Tensor) else out[0])

    def _logits_of(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """Return logits through the model's own forward, which scales and caps them as its family does."""
        with self._model.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden):
            logits: Tensor = self._model(input_ids=ids[None, :1], use_cache=False).logits
        return logits

    def _lora(self, name: str, _: nn.Module, x: tuple[Tensor], out: Tensor) -> Tensor:
        a, b = (self._added[f"{name}.lora_{side}.default.weight"] for side in "AB")
        return out + x[0] @ a.T @ b.T * self._scale

    def _adapted_experts(self, experts: Any, name: str, keys: list[str], *args: Any, **kwargs: Any) -> Any:
        """Run the experts' own forward on stacks that have the adapter merged in, as peft does."""
        merged = copy.copy(experts)
        for key in keys:
            change = self._added[f"{name}.lora_B.{key}"] @ self._added[f"{name}.lora_A.{key}"] * self._scale
            vars(merged)[key] = getattr(experts, key) + (
                change.mT if vars(experts).get("is_transposed") else change
            )
        return type(experts).forward(merged, *args, **kwargs)

    def _token_rows_in(self, embedding: nn.Module, ids: tuple[Tensor], out: Tensor) -> Tensor:
        rows = self._added["token_rows.embedding"] * getattr(embedding, "embed_scale", 1.0)
        return out + (ids[0][..., None] == self._tokens).to(rows.dtype) @ rows


def _dtype_of(added: str, model: Any, last_layer: str) -> torch.dtype:
    """Return an added parameter's type, which is that of the layer that it adapts or copies."""
    like: Tensor = model.get_input_embeddings().weight
    if ".lora_" in added:
        like = model.get_parameter(f"{added.partition('.lora_')[0]}.{added.rpartition('.')[2]}")
    elif ".mtp_block." in added:
        like = model.get_parameter(f"{last_layer}.{added.partition('.mtp_block.')[2]}")
    return like.dtype


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None:
        total += parameter.grad
        parameter.grad = None


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return each row's cross-entropy, computed in fp64.

    A CPU's fp32 softmax alone puts a real model's gradients off by 1e-3.
    """

    def of(rows: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(rows.double(), wanted, reduction="none", label_smoothing=smoothing).float()

    return in_pieces(of, logits, targets)


def in_pieces(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Apply a function of rows to a few rows at a time, since it makes copies of them in fp64."""
    parts = zip(*(tensor.split(_ROWS_IN_FP64) for tensor in tensors), strict=True)
    return torch.cat([checkpoint(function, *part, use_reentrant=False) for part in parts])


def _picks_one_expert(tensor: Tensor, index: Any) -> bool:
    whole_number = type(index) is int or (
        isinstance(index, Tensor) and not index.ndim and index.dtype == torch.long
    )
    return isinstance(tensor, nn.Parameter) and tensor.ndim == 3 and whole_number


class _Ties(TorchFunctionMode):
    """This mode makes a router's top-k choose `theirs` where rounding could have, or with `follow` always."""

    def __init__(self, step: PlainStep, follow: bool) -> None:
        super().__init__()
        self._step, self._follow = step, follow
        self.theirs: Tensor | None = None
        self.widths = set[int]()  # of the router's weights, which tell a top-k of experts from one of groups
        self.mine: Tensor | None = None  # what the router would have chosen
        self._masked: tuple[Tensor, Tensor] | None = None  # the router's scores, after and before a mask
        self._experts: dict[Tensor, tuple[Tensor, ...]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and _picks_one_expert(*args):
            # Indexing would give each expert a gradient of the whole stack's size, which takes minutes.
            if args[0] not in self._experts:
                self._experts[args[0]] = args[0].unbind()
            return self._experts[args[0]][int(args[1])]
        result = func(*args, **kwargs or {})
        theirs = self.theirs
        if theirs is not None and func.__name__ == "masked_fill":
            self._masked = result, args[0]
        if (
            func.__name__ != "topk"
            or theirs is None
            or result[1].shape != theirs.shape
            or args[0].shape[-1] not in self.widths
            or theirs.max() >= args[0].shape[-1]
        ):
            return result
        scores, mine = args[0], result[1]
        self.mine = mine
        if self._follow:
            # Rounding also decides which groups of experts a router masks.
            unmasked = self._masked[1] if self._masked and self._masked[0] is scores else scores
            return type(result)((unmasked.gather(-1, theirs), theirs))
        shortfall = (result[0].sort().values - scores.gather(-1, theirs).sort().values).amax(-1)
        differs = (mine.sort().values != theirs.sort().values).any(-1)
        tied = differs & (shortfall <= _NEAR_TIE * scores.nan_to_num(neginf=0).abs().amax(-1))
        self._step.near_ties += int(tied.sum())
        chosen = torch.where(tied[:, None], theirs, mine)
        return type(result)((scores.gather(-1, chosen), chosen))
