"""Every private name of torch that this package uses. tests/test_compat.py fails when one changes."""

from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

__all__ = ["disable_dispatch_modes", "is_in_torch_dispatch_mode"]
