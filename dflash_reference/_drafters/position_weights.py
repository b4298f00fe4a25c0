"""How much each slot of a block counts. A draft is accepted only if all before it are."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

_DPACE_FLOOR = 0.5  # the paper's alpha: a hopeless slot still leaves the later ones some weight


class PositionWeights(Protocol):
    def settings(self) -> dict[str, Any]:
        """The fields of `TrainConfig` that choose these weights."""

    def prior(self, block_size: int) -> npt.NDArray[np.float64]:
        """Each slot's weight, as far as it is known before the forward pass."""

    def finish(
        self, prior: Tensor, losses: Tensor, gradient: Tensor, rows: Tensor, shape: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """Return the final weights and their sum, and rescale `gradient` to them in place.

        The tensors have a row for each scored slot. `rows` places those in [blocks, block_size].
        """


@dataclass(frozen=True)
class Decay:
    """Exponential decay, as in the DFlash paper: slot k weighs exp(-(k - 1) / rate)."""

    rate: float

    def settings(self) -> dict[str, Any]:
        return {"position_weights": "decay", "loss_decay": self.rate}

    def prior(self, block_size: int) -> npt.NDArray[np.float64]:
        return np.asarray(np.exp(-(np.arange(block_size) - 1).clip(0) / self.rate))

    def finish(self, prior: Tensor, *_others: Any, **_named: Any) -> tuple[Tensor, Tensor]:
        return prior, prior.sum(dtype=torch.float64)


class Dpace:
    """D-PACE (arXiv 2605.18810): a slot's part in the expected number of accepted drafts."""

    def settings(self) -> dict[str, Any]:
        return {"position_weights": "dpace", "loss_decay": None}

    def prior(self, block_size: int) -> npt.NDArray[np.float64]:
        return np.ones(block_size)

    def finish(
        self, prior: Tensor, losses: Tensor, gradient: Tensor, rows: Tensor, shape: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        by_block = losses.new_zeros(2, *shape)
        # Padding repeats row 0 with a prior of 0, and that row may be scored.
        by_block.view(2, -1).index_add_(1, rows, torch.stack([losses * prior, prior]))
        weights = dpace_weights(*by_block).flatten().index_select(0, rows) * prior
        gradient *= weights[:, None]  # they count as constants
        return weights, weights.sum()


def dpace_weights(losses: Tensor, scored: Tensor) -> Tensor:
    """Weigh [blocks, block_size] losses. `scored` is 1 or 0, and a slot with 0 is passed over."""
    confidence = _DPACE_FLOOR + (1 - _DPACE_FLOOR) * (-losses * scored).exp()
    accepted = confidence.cumprod(1) * scored
    return accepted.flip(1).cumsum(1).flip(1) * scored


def position_weights(name: str, block_size: int, decay: float | None = None) -> PositionWeights:
    """Build the named weights. The default decay fits the paper's: 4 at block size 8, 7 at 16."""
    return Dpace() if name == "dpace" else Decay(decay or 1 + 3 * block_size / 8)
