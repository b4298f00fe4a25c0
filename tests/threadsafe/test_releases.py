"""Patches tell releases apart by their code."""

import contextlib
import importlib

import torch

import torch_threadsafe_compile as library
from torch_threadsafe_compile import _patch
from torch_threadsafe_compile._patches import PATCHES, fullgraph
from torch_threadsafe_compile._proof.races.dynamo import graph_break_beside_fullgraph_calls
from torch_threadsafe_compile._proof.races.support import keep_cuda_stand_in_alive

from .support import fresh


@fresh
def test_the_version_string_changes_no_edit():
    def outcome():
        with library.enabled(strict=True, allow_untested=True):
            return library.status(), [type(edit) for edit in library._REGISTRY._edits]

    for patch in PATCHES:
        if patch.module.startswith("torch"):
            with contextlib.suppress(ImportError):
                importlib.import_module(patch.module)
    expected = outcome()
    for version in ("2.9.0", "2.13.0a0+nv26.05", "3.0.0"):
        torch.version.__version__, torch.__version__ = version, type(torch.__version__)(version)
        assert outcome() == expected, version


@fresh
def test_fullgraph_calls_work_on_a_torch_without_headers():
    assert _patch.header("no/such/header.h") == ""
    fullgraph.header = lambda _path: ""
    keep_cuda_stand_in_alive()
    library.enable(strict=True)
    graph_break_beside_fullgraph_calls()
