"""The sizes of attention's tiles on each kind of card.

They were chosen by compiling: each fits the card's shared memory and registers. No card has timed them.
"""

from typing import NamedTuple

import torch

from minillm_kernels.devices import Card

FEW_LANES = 16  # the smallest tile that Triton multiplies; a decode step of one sequence fits it


class Tiling(NamedTuple):
    """The tile size and the launch options of the attention kernel. A lane is one query head of one row."""

    lanes: int
    block: int  # keys
    warps: int
    stages: int
    programs_per_multiprocessor: int
    fewest_kept: int = 1  # the shortest list of best keys that a lane may keep
    part: int = 0  # how many of a head's dimensions are multiplied at a time; 0 for all

    @classmethod
    def of(cls, card: Card, n_lanes: int, head_size: int, dtype: torch.dtype) -> "Tiling":
        """Return the smallest tile that holds the lanes, among those that fit the card."""
        is_small = n_lanes <= FEW_LANES or head_size > 128
        if card.is_radeon:
            # Triton before 3.9 fails to compile for these cards if a list is narrower than a matrix instruction.
            if is_small or not uses_tensor_cores(card, dtype):
                return cls(16, 16, 8, 1, 2, fewest_kept=16, part=64 if head_size > 128 else 0)
            return cls(64, 16, 4, 1, 2, fewest_kept=16)
        if not uses_tensor_cores(card, dtype):  # Plain multiplications need more registers.
            return cls(16, 16 if head_size > 128 else 32, 8, 2, 1) if is_small else cls(64, 16, 8, 2, 1)
        if card.is_amd:  # These have 64 KB of shared memory.
            return cls(16, 32 if head_size > 128 else 64, 4, 2, 1) if is_small else cls(128, 32, 8, 1, 1)
        if is_small:
            return cls(16, 32 if head_size > 128 else 64, 4, 3, 2)
        if card.architecture == "sm_90":
            return cls(64, 64, 4, 3, 2) if n_lanes <= 64 else cls(128, 64, 8, 3, 1)
        if card.architecture in ("sm_100", "sm_103", "sm_110"):  # Blackwell for data centres spills a larger tile.
            return cls(64, 32, 8, 4, 1)
        return cls(128, 32, 8, 4, 1)  # Unlike Hopper, most cards load both factors of a product into registers.

    def kept_for(self, top_k: int) -> int:
        """Return how many keys a lane keeps. Triton's sizes are powers of two, and each is a kernel of its own."""
        return top_k and max(1 << (top_k - 1).bit_length(), self.fewest_kept)


def uses_tensor_cores(card: Card, dtype: torch.dtype) -> bool:
    """False for float32, which tensor cores would round, and for cards before Ampere or RDNA 3."""
    return dtype != torch.float32 and not card.is_before_ampere and not (card.is_radeon and card.architecture < "gfx11")
