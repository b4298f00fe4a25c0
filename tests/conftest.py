"""pytest loads this for the stress suite too, in a clone, so it needs only pytest and torch."""

import os

import pytest
import torch


def pytest_configure():
    # Beside other tests, a pool for such small tensors would mostly spin. Children inherit this.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The trainer's last tests are short, so no worker is left alone with a long one at the end."""
    items.sort(key=lambda item: item.path.parent.name == "dflash")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
