"""What every test run gets: seeded property tests, and a token cache of its own."""

from collections.abc import Iterator

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "hp",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("hp")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config) -> Iterator[None]:
    cache = tmp_path_factory.mktemp("cache")
    # A kernel's name has its source's digest, so all runs can share one build.
    if shared := getattr(pytestconfig, "cache", None):
        (cache / "kernels").symlink_to(shared.mkdir("hp_kernels"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HP_CACHE", str(cache))
        yield


@pytest.fixture(autouse=True)
def _seeded() -> None:
    import torch

    torch.manual_seed(0)
    # Tiny tensors gain nothing from threads, and bit-for-bit checks need the ranks' count.
    torch.set_num_threads(1)
