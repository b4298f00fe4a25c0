"""Finds what a model does around its head, by running its own code on known numbers.

Config keys do not tell: `logits_scaling` divides in Granite and multiplies in HyperCLOVA X, and
Gemma 3's vision wrapper ignores the cap that its text model applies.
"""

from typing import Any

import torch
from torch import Tensor

from .._drafters.backbone import LogitTransform

# Powers of two, which every dtype holds: from far below any cap to far above it.
_PROBE = 2.0 ** torch.tensor([-20, -2, 0, 2, 4, 6, 40], dtype=torch.float64)


class _BackboneOutput:
    """Stands in for any of transformers' output classes. All but the last hidden state is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


@torch.no_grad()
def measure_logit_transform(skeleton: Any) -> LogitTransform | None:
    """Return None if the model does more than scale and cap. This uses the skeleton up."""
    embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    probe, head_inputs = torch.cat([_PROBE, -_PROBE]), []

    def known_logits(hidden: Tensor) -> Tensor:
        head_inputs.append(hidden)
        return probe.repeat(len(head.weight))[None, None, : len(head.weight)].clone()

    ones = torch.ones(1, 1, embedding.weight.shape[1], dtype=torch.float64)
    for module in skeleton.modules():
        parts = set(module.modules())
        if embedding in parts and head not in parts and module is not embedding:
            module.forward = lambda *_, **__: _BackboneOutput(ones)
    head.forward = known_logits
    try:
        logits = skeleton.eval()(input_ids=torch.zeros(1, 1, dtype=torch.long)).logits[0, 0]
        (input_scale,) = head_inputs[0].unique().tolist()
        scale, largest = float(logits[0] / probe[0]), float(logits[len(_PROBE) - 1])
    except Exception:  # its code needs more than the stand-ins give, such as further weights
        return None
    cap = _rounded(largest) if largest < scale * _PROBE[-1] / 2 else None
    transform = LogitTransform(input_scale, _rounded(scale), cap)
    expected = transform.after_head(known_logits(ones)[0, 0])
    fits = logits.shape == expected.shape and torch.allclose(logits.double(), expected, rtol=1e-4)
    return transform if fits else None


def _rounded(value: float) -> float:
    """Drop the noise of float32, so that a scale of 1 is exactly 1."""
    return float(f"{value:.6g}")
