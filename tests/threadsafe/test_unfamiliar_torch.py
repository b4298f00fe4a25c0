"""What becomes of the patches on a torch that we have not tested."""

import ast
import functools
import inspect
import json
import os
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.fx import _symbolic_trace as fx

import torch_threadsafe_compile as library
from tests.harness import ROOT, run_python
from torch_threadsafe_compile import _fingerprints, _self_check
from torch_threadsafe_compile._mechanisms.edits import Actions, SetAttribute
from torch_threadsafe_compile._patch import Patch
from torch_threadsafe_compile._patches import PATCHES
from torch_threadsafe_compile._proof.races.support import FX_ERROR, X, traced_modules, while_parked
from torch_threadsafe_compile._proof.self_check import dependencies
from torch_threadsafe_compile._registry import Registry

from .support import fresh, snapshot, states


@fresh
def test_this_release_is_recorded():
    unfamiliar = [
        n for n, used in dependencies().items() if not _fingerprints.match_a_release(used[0])
    ]
    assert unfamiliar == [], "see: python tools/fingerprints.py"


def test_what_a_patch_depends_on_exists_in_some_release():
    for name in {name for patch in PATCHES for name in patch.depends_on}:
        assert _fingerprints.recorded()[name].keys() - {_fingerprints.ABSENT}, name


def test_a_fingerprint_follows_code_but_not_comments(tmp_path):
    def fingerprint(source):
        (tmp_path / "torch.py").write_text(source)
        _fingerprints._without_long_strings.cache_clear()
        with mock.patch.object(_fingerprints, "torch_folder", lambda: tmp_path / "torch"):
            return _fingerprints.fingerprint.__wrapped__("torch:Tracer.trace")

    source = (
        "class Tracer:\n    def trace(\n        self,\n    ):\n        a = 1\n\n        b = 2\n"
    )
    same = [source.replace("1\n", "1  # one\n# none\n"), source + "    def other(self): ...\n"]
    assert set(map(fingerprint, same)) == {fingerprint(source)}
    assert fingerprint(source.replace("b = 2", "b = 3")) != fingerprint(source)
    assert fingerprint(source.replace("Tracer", "Other")) == _fingerprints.ABSENT


def test_a_fingerprint_covers_a_definition_to_its_last_line():
    parse = functools.cache(lambda path: ast.parse(path.read_text()))
    for name in _fingerprints.recorded():
        module, _, qualname = name.partition(":")
        if not (path := _fingerprints.path_of(module)).is_file():
            continue
        node = parse(path)
        for part in qualname.split("."):
            node = next(
                (it for it in getattr(node, "body", ()) if getattr(it, "name", "") == part), None
            )
        if node:
            last_line = path.read_text().split("\n")[node.end_lineno - 1].rpartition('"""')[2]
            assert f"{last_line}\n" in _fingerprints.source_of(name), name


def changed_torch(folder, changes):
    """Make a torch in `folder` whose files are links to the real one's, except for `changes`."""
    real, copy = Path(torch.__file__).parent, folder / "torch"
    copy.mkdir()
    for entry in real.iterdir():
        if entry.name in {Path(path).parts[0] for path in changes}:
            shutil.copytree(entry, copy / entry.name, copy_function=os.symlink)
        else:
            (copy / entry.name).symlink_to(entry)
    for path, (old, new) in changes.items():
        source = (copy / path).read_text()
        assert old in source
        (copy / path).unlink()
        (copy / path).write_text(source.replace(old, new))


SCRIPT = """
import json, pathlib, sys
sys.path.append(pathlib.Path("no string"))
import torch_threadsafe_compile as library
library.enable()
import torch
assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
print(json.dumps(library.status()))
"""


def test_a_patch_whose_code_has_changed_applies_only_if_it_passes_its_check(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    saving = "        rng_state = torch.clone(torch.random.get_rng_state())\n"
    context = "def set_ctx_getter(ctx_getter"
    changed_torch(
        tmp_path,
        {  # the first no longer works with our stand-in for a state, and the second is harmless
            "_dynamo/utils.py": (saving, f"{saving}        assert torch.is_tensor(rng_state)\n"),
            "_library/fake_impl.py": (context, context.replace("(", "( ")),
        },
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    first, again = (run_python("-c", SCRIPT) for _ in range(2))
    for result in (first, again):
        assert result.returncode == 0, result.stderr
        status = json.loads(result.stdout)
        assert [name for name in status if status[name]["state"] == "untested"] == [
            "backend_restores"
        ]
        assert "breaks ordinary programs" in status["backend_restores"]["reason"]
        assert status["fake_kernel_context"]["state"] == "applied"
        assert result.stderr.count("UnsupportedPatchWarning") == 1
    assert "is checking its patches" in first.stderr
    assert "is checking its patches" not in again.stderr

    lines = run_python(ROOT / "tools/fingerprints.py").stdout.splitlines()
    assert [line.split() for line in lines[:-1]] == [
        ["changed", "torch._dynamo.utils:preserve_rng_state", "(backend_restores)"],
        ["changed", "torch._library.fake_impl:set_ctx_getter", "(fake_kernel_context)"],
    ]


def forget_all_releases():
    _fingerprints.recorded().clear()
    _self_check._cache_key = lambda: "never written"


def check_headline_fix(compiled):
    assert torch.equal(while_parked(traced_modules, lambda: compiled(X)), X + 1)
    with pytest.raises(RuntimeError, match=FX_ERROR):
        traced_modules(lambda: compiled(X))


def warm_function():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(X)
    return compiled


@fresh
def test_without_a_check_one_warning_gives_a_remedy_and_the_headline_fix_holds():
    forget_all_releases()
    compiled, sys.frozen = warm_function(), True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        library.enable()
    (warning,) = caught
    assert "cannot start Python" in str(warning.message)
    assert library.status()["first_call"]["state"] == "untested"
    check_headline_fix(compiled)
    with pytest.raises(library.UnsupportedPatchError, match="allow_untested=True"):
        library.enable(strict=True)
    library.disable()
    library.enable(strict=True, allow_untested=True)
    assert "untested" not in states()


@fresh
def test_the_headline_fix_needs_no_source_files():
    early, before = warm_function(), snapshot()
    no_source = mock.patch.object(inspect, "getsource", side_effect=OSError)
    with no_source, pytest.warns(library.UnsupportedPatchWarning):
        library.enable()
    assert library.status()["fx_tracing_flag"]["state"] in ("applied", "not needed")
    for compiled in (early, warm_function()):
        check_headline_fix(compiled)
    asks = torch.compile(lambda x: x + fx.is_fx_symbolic_tracing(), backend="eager", fullgraph=True)
    assert torch.equal(asks(X), X)
    library.disable()
    assert snapshot() == before


@fresh
def test_an_edit_that_fails_takes_its_patch_back():
    def plan(module):
        return [SetAttribute(module, "edited", True), Actions(lambda: 1 / 0, print)]

    library._REGISTRY = Registry([Patch("fails", "json", plan)])
    with pytest.warns(library.UnsupportedPatchWarning, match="ZeroDivisionError"):
        library.enable()
    assert states() == {"unsupported"}
    assert not hasattr(json, "edited")
