import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.harness import ROOT
from torch_threadsafe_compile._environment import SWITCH
from torch_threadsafe_compile._proof.interleaving import PATIENCE


@dataclass(frozen=True)
class Venv:
    """A venv outside the checkout, which borrows this interpreter's packages, but not ours."""

    folder: Path

    def create(self):
        venv.create(self.folder, symlinks=True)
        # A folder that a .pth file names has its own passed over, an editable install's included.
        borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        (self.site_packages / "_borrowed.pth").write_text("\n".join(borrowed))
        return self

    @property
    def python(self):
        return self.folder / "bin/python"

    @property
    def site_packages(self):
        return Path(sysconfig.get_path("purelib", "venv", {"base": self.folder}))

    def environment(self, **added):
        dropped = ("PYTHONPATH", "PYTEST_", "TORCH_DEVICE_BACKEND_AUTOLOAD", SWITCH)
        return {k: v for k, v in os.environ.items() if not k.startswith(dropped)} | added

    def run(self, *arguments, env=None, **options):
        """Run its Python, with `env` added to an environment that has none of our variables."""
        return subprocess.run(
            [self.python, *map(str, arguments)],
            env=self.environment(**env or {}),
            **{"cwd": self.folder, "capture_output": True, "text": True, "timeout": PATIENCE}
            | options,
        )

    def install(self, *arguments):
        options = ["--no-deps", "--no-index", "--ignore-installed"]
        result = self.run("-m", "pip", "install", *options, *arguments)
        assert result.returncode == 0, result.stderr
        return self


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """The path of a wheel built from the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def installed_wheel(wheel, tmp_path_factory):
    """A `Venv` with the wheel in it: `installed_wheel.run("-m", "torch_threadsafe_compile")`."""
    return Venv(tmp_path_factory.mktemp("venv")).create().install(wheel)
