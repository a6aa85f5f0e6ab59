"""Master weights and fp32 gradient sums for parameters that FSDP does not manage."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from hp_parallel._compat import foreach_copy_
from hp_parallel.data_parallel.precision import materialize, replace_data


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
        self._copies: list[tuple[nn.Parameter, nn.Parameter]] = []
        for name, parameter in parameters.items():
            held_in = master_dtype if dtypes[parameter] == master_dtype else torch.float32
            self.masters[name] = master = nn.Parameter(materialize(parameter, master_device, held_in))
            master.grad_dtype = torch.float32
            master.grad = torch.empty_like(master, dtype=torch.float32)
            replace_data(parameter, master.detach().to(device, dtypes[parameter]))
            parameter.register_post_accumulate_grad_hook(partial(_accumulate, self._stale, name, master.grad))
            if (parameter.dtype, parameter.device) != (master.dtype, master.device):
                self._copies.append((parameter, master))

    def gradient(self, name: str) -> Tensor:
        """Return the sum of a parameter's gradients so far, which the caller may add to."""
        gradient, stale = self.claim(name)
        return gradient.zero_() if stale else gradient

    def claim(self, name: str) -> tuple[Tensor, bool]:
        """Return that sum's memory, and whether the caller must overwrite it since the sum is zero."""
        gradient, stale = self.masters[name].grad, name in self._stale
        assert gradient is not None
        self._stale.discard(name)
        return gradient, stale

    def restart_sums(self, names: Iterable[str]) -> None:
        """Let these sums begin anew with the next gradient. Until that arrives, they keep their values."""
        self._stale.update(names)

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the masters' values into the module."""
        if self._copies:
            foreach_copy_(*map(list, zip(*self._copies, strict=True)))


def _accumulate(stale: set[str], name: str, total: Tensor, parameter: Tensor) -> None:
    if parameter.grad is None:
        return
    # Overwriting on first arrival saves zeroing every sum, and then reading the zeros.
    if name in stale:
        stale.remove(name)
        total.copy_(parameter.grad)
    else:
        total.add_(parameter.grad.to(total.device))
    parameter.grad = None
