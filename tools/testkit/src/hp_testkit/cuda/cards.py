"""The cards that can be emulated, by their data sheets and by the checks in torch's source."""

from dataclasses import dataclass
from types import SimpleNamespace


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory: int  # bytes
    processors: int
    threads: int  # of one processor
    shared_memory: int  # the most bytes of a block
    memory_khz: int
    bus_bits: int

    @property
    def has_bf16(self) -> bool:
        """Whether tensor cores and fused attention take it. Flash attention begins there too."""
        return self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_grouped_matmul(self) -> bool:
        """Whether one kernel multiplies by all experts, in bf16. Otherwise torch loops on the host."""
        return self.capability[0] in (9, 10)

    def trains_flash(self, width: int) -> bool:
        """`check_requires_grad_and_head_dim_gt192_constraints_on_sm86_89_or_120` in sdp_utils.cpp."""
        return not ((8, 6) <= self.capability <= (8, 9) and 192 < width <= 224)

    def properties(self) -> SimpleNamespace:
        return SimpleNamespace(
            name=self.name,
            gcnArchName=self.name,
            major=self.capability[0],
            minor=self.capability[1],
            total_memory=self.memory,
            warp_size=32,
            multi_processor_count=self.processors,
            regs_per_multiprocessor=65536,
            max_threads_per_multi_processor=self.threads,
            max_threads_per_block=1024,
            shared_memory_per_block=49152,
            shared_memory_per_block_optin=self.shared_memory,
            shared_memory_per_multiprocessor=self.shared_memory,
            L2_cache_size=4 << 20,
            is_integrated=0,
            memory_clock_rate=self.memory_khz,
            memory_bus_width=self.bus_bits,
        )


CARDS = {
    "T4": Card("Tesla T4 (emulated)", (7, 5), 15 << 30, 40, 1024, 65536, 5001000, 256),
    "4090": Card("NVIDIA GeForce RTX 4090 (emulated)", (8, 9), 24 << 30, 128, 1536, 101376, 10501000, 384),
    "A100": Card("NVIDIA A100 (emulated)", (8, 0), 80 << 30, 108, 2048, 166912, 1593000, 5120),
    "H100": Card("NVIDIA H100 (emulated)", (9, 0), 80 << 30, 132, 2048, 232448, 2619000, 5120),
}
