"""The order of the trainer's folders, and the seams that a newcomer extends."""

import dataclasses
import inspect
import re
from typing import Literal

import pytest
import torch

import dflash_reference
from dflash_reference import evaluate, train
from dflash_reference._commands import cli
from dflash_reference._drafters.architectures import ARCHITECTURES
from dflash_reference._drafters.config import DrafterConfig
from dflash_reference._drafters.dflash.model import DFlashDrafter, DFlashObjective
from dflash_reference._drafters.layers import Layer
from dflash_reference._drafters.objective import Architecture
from dflash_reference._formats import FORMATS
from dflash_reference._formats.loading import load_drafter
from dflash_reference._settings.fields import choices_of
from tests.harness import ROOT, run_python
from tests.imports import imports_of

from .drafters import read_config
from .runs import resume, train_until

PACKAGE = ROOT / "dflash_reference"
PAGE = (ROOT / "docs" / "trainer" / "architecture.md").read_text()
ORDER = re.findall(r"(?m)^\| `(_\w+)/` \|", PAGE)


def test_every_module_lies_in_a_folder_that_the_docs_list():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ORDER)
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_those_above_it(folder):
    allowed = tuple(f"dflash_reference.{name}." for name in ORDER[: ORDER.index(folder) + 1])
    for path in (PACKAGE / folder).rglob("*.py"):
        for name in imports_of(path):
            assert name.startswith(allowed) or not name.startswith("dflash_reference"), path
            assert not name.startswith("torch_threadsafe_compile._"), path


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; import dflash_reference.__main__ as m"
    result = run_python("-c", f"{code}; m.main()", "export", "--help")
    assert all(name in result.stdout for name in FORMATS), result.stderr


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("train", "samples per step, in all (default: 12 on CUDA, 4 on the CPU)"),
        ("regenerate", "(default: 2048)"),
        ("eval", "(default: 64)"),
        ("generate", "(default: 256)"),
        ("demo", "(default: built in)"),
    ],
)
def test_help_shows_defaults(capsys, command, shown):
    with pytest.raises(SystemExit):
        cli.run([command, "--help"])
    assert shown in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("name", "positional"),
    [
        ("generate", ["drafter", "prompt"]),
        ("evaluate", ["drafter", "data"]),
        ("export", ["drafter", "out"]),
        ("regenerate", ["target", "data", "out"]),
    ],
)
def test_a_public_function_takes_its_required_flags_by_position(name, positional):
    parameters = inspect.signature(getattr(dflash_reference, name)).parameters.values()
    assert [each.name for each in parameters if each.kind != each.KEYWORD_ONLY] == positional


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledConfig(DrafterConfig):
    first_scale: float = 0.5


class ScaledLayer(Layer):
    def __init__(self, config):
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.empty(1))

    def forward(self, *args, **kwargs):
        return self.scale * super().forward(*args, **kwargs)


class ScaledDrafter(DFlashDrafter):
    layer_class = ScaledLayer

    def initial_weight(self, name, shape, generator):
        weight = super().initial_weight(name, shape, generator)
        return weight * self.config.first_scale if name.endswith("scale") else weight


def test_a_new_architecture_trains_resumes_and_decodes_with_one_entry(configure, data, monkeypatch):
    scaled = Architecture("ScaledModel", ScaledConfig, ScaledDrafter, DFlashObjective)
    flag = dflash_reference.TrainConfig.__dataclass_fields__["architecture"]
    assert list(choices_of(flag)) == list(ARCHITECTURES)
    monkeypatch.setitem(ARCHITECTURES, "scaled", scaled)
    monkeypatch.setattr(flag, "type", Literal["scaled"])
    resume(config := train_until(configure(architecture="scaled"), 2))
    folder = config.out / "drafter"
    assert read_config(folder)["dflash_config"]["first_scale"] == 0.5
    assert 0 < abs(load_drafter(folder).drafter.layers[0].scale.item() - 0.5) < 0.1
    assert evaluate(folder, data, limit=1, max_new_tokens=8).identical == 1
    assert read_config(train(configure(init=folder, steps=1)))["architectures"] == ["ScaledModel"]
