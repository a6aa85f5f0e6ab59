"""Master weights and fp32 gradient sums for parameters that FSDP does not manage."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from hp_mesh import Traits
from hp_parallel._compat import foreach_add_
from hp_parallel.data_parallel.copies import copy_each
from hp_parallel.data_parallel.precision import materialize, replace_data

_BATCHING = Traits.kinds_with(lambda traits: traits.fused_foreach)
_SMALL = 1 << 18
# Small gradients wait until they are this share of all, within these counts of elements.
_PENDING_SHARE, _LEAST_PENDING, _MOST_PENDING = 1 / 32, 1 << 16, 1 << 23


class MasterWeights:
    """Keeps a master for each of a module's `parameters`, and moves their gradients into the master's.

    The parameters go to `device` in their `dtypes`. One that is then like its master shares its memory.
    A master is in fp32, unless its parameter computes in `master_dtype`.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        dtypes: Mapping[nn.Parameter, torch.dtype],
        device: torch.device,
        master_device: torch.device,
        master_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.masters: dict[str, nn.Parameter] = {}
        self._stale = set(parameters)  # Their gradients count as zero, whatever the memory holds.
        self._pending: dict[str, Tensor] = {}  # small gradients, which are added to their sums together
        share = _PENDING_SHARE * sum(parameter.numel() for parameter in parameters.values())
        self._room = self._pending_elements = min(max(share, _LEAST_PENDING), _MOST_PENDING)
        self._copies: list[tuple[nn.Parameter, nn.Parameter]] = []
        for name, parameter in parameters.items():
            held_in = master_dtype if dtypes[parameter] == master_dtype else torch.float32
            self.masters[name] = master = nn.Parameter(materialize(parameter, master_device, held_in))
            master.grad_dtype = torch.float32
            master.grad = torch.empty_like(master, dtype=torch.float32)
            replace_data(parameter, master.detach().to(device, dtypes[parameter]))
            parameter.register_post_accumulate_grad_hook(partial(_accumulate, weakref.proxy(self), name))
            if (parameter.dtype, parameter.device) != (master.dtype, master.device):
                self._copies.append((parameter, master))

    def gradient(self, name: str) -> Tensor:
        """Return the sum of a parameter's gradients so far, which the caller may add to."""
        gradient, stale = self.claim(name)
        return gradient.zero_() if stale else gradient

    def claim(self, name: str) -> tuple[Tensor, bool]:
        """Return that sum's memory, and whether the caller must overwrite it since the sum is zero."""
        if name in self._pending:
            self._add_pending()
        gradient, stale = self.masters[name].grad, name in self._stale
        assert gradient is not None
        self._stale.discard(name)
        return gradient, stale

    def restart_sums(self, names: Iterable[str]) -> None:
        """Let these sums begin anew with the next gradient. Until that arrives, they keep their values."""
        for name in names:
            self._stale.add(name)
            self._pending.pop(name, None)

    @property
    def are_empty(self) -> bool:
        """Whether no sum has had a gradient since it began anew."""
        return len(self._stale) == len(self.masters) and not self._pending

    def complete(self) -> None:
        """Make each sum's memory hold its value."""
        for name in self.masters:
            self.gradient(name)

    def take_as_written(self) -> None:
        """Trust each sum's memory, after a CUDA graph has filled it."""
        self._stale.clear()

    def add(self, name: str, gradient: Tensor) -> None:
        """Add a gradient to its sum. On an accelerator, a launch for each small one would bound the step."""
        if name in self._pending:
            self._add_pending()
        batched = gradient.device.type in _BATCHING and gradient.device == self.masters[name].device
        if batched and gradient.numel() <= _SMALL:
            self._pending[name] = gradient
            self._room -= gradient.numel()
            if self._room <= 0:
                self._add_pending()
            return
        # Overwriting on first arrival saves zeroing every sum, and then reading the zeros.
        total, stale = self.claim(name)
        if stale:
            total.copy_(gradient)
        else:
            total.add_(gradient.to(total.device))

    def _add_pending(self) -> None:
        pending, self._pending, self._room = self._pending, {}, self._pending_elements
        claims = [(*self.claim(name), gradient) for name, gradient in pending.items()]
        copy_each([(total, gradient) for total, stale, gradient in claims if stale])
        if later := [(total, gradient.view(-1)) for total, stale, gradient in claims if not stale]:
            # Tensors of two types would be added one at a time.
            totals, gradients = zip(*later, strict=True)
            in_fp32 = torch.cat(gradients).float().split([len(gradient) for gradient in gradients])
            foreach_add_([total.view(-1) for total in totals], in_fp32)

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the masters' values into the module."""
        copy_each(self._copies)


def _accumulate(masters: MasterWeights, name: str, parameter: Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    if gradient is not None:
        masters.add(name, gradient)
