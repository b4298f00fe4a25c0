"""Decoding with the hybrid target."""

from pathlib import Path

from decoding import hybrid_ratios
from worker import Link


def measure(link: Link, folder: Path) -> None:
    link.reserve(17)
    hybrid_ratios(folder)  # compiles and tunes, beside the other parts
    with link.alone():
        step, round_ = hybrid_ratios(folder)
    link.record("hybrid step: reads of the weights", step)
    link.record("hybrid round: plain steps", round_)
