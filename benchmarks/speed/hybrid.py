"""Decoding with the hybrid target."""

import dataclasses
from pathlib import Path
from unittest import mock

import common
from decoding import hybrid_ratios
from worker import Link


def measure(link: Link, folder: Path) -> None:
    """Tune the kernels on a few layers first: all of them take most of the card."""
    drafter = dataclasses.replace(common.SIZE.drafter, target_layer_ids=(1,), num_target_layers=4)
    link.reserve(16)
    with mock.patch.object(common, "SIZE", dataclasses.replace(common.SIZE, drafter=drafter)):
        hybrid_ratios(folder)
    common.free_memory()
    link.reserve(62)
    with link.alone():
        step, round_ = hybrid_ratios(folder)
    link.record("hybrid step: reads of the weights", step)
    link.record("hybrid round: plain steps", round_)
