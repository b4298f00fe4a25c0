"""Try the patches whose torch code we do not know, in another process, once for each torch.

The GPUs are hidden from it. Processes that start together each run the check.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from ._environment import ALLOW_UNTESTED, SKIP, SWITCH
from ._fingerprints import fingerprint, recorded, torch_folder
from ._mechanisms.counters import log

_TIMEOUT = 300  # seconds
_FROM_A_BUSY_MACHINE = re.compile("process hung|Killed")
# They would spoil the check, or be spoilt by it.
_NOT_PASSED_ON = (SKIP, "TORCHDYNAMO_", "TORCH_COMPILE_", "TORCH_LOGS", "TORCH_TRACE")


def failure_of(patch: str, *, is_invasive: bool) -> str | None:
    """Why the patch must be left out, or None. With no check, only an invasive one must."""
    outcomes = _outcomes()
    if isinstance(outcomes, dict):
        return outcomes.get(patch)
    return outcomes if is_invasive else None


def summary() -> str:
    if isinstance(outcomes := _outcomes(), str):
        return f"the invasive patches are left out, since {outcomes}"
    failed = ", ".join(name for name, failure in outcomes.items() if failure)
    return f"patches that did not pass a check on it are left out ({failed})"


@functools.cache
def _outcomes() -> dict[str, str | None] | str:
    """Each patch's failure or None, or else why the check could not run."""
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(folder, "torch_threadsafe_compile", f"{_cache_key()}.json")
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(cache.read_text()))
    log.warning(
        "torch_threadsafe_compile is checking its patches on this torch, whose code differs from "
        "the tested releases. That takes some seconds, and the result is kept in %s.",
        cache.parent,
    )
    try:
        outcomes = _run()
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        detail = (getattr(error, "stderr", None) or str(error)).strip().rpartition("\n")[2]
        return f"the check could not run: {detail}"
    if not _FROM_A_BUSY_MACHINE.search(json.dumps(outcomes)):
        with contextlib.suppress(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            cache.write_text(json.dumps(outcomes))  # a torn file is no JSON, and is made anew
    return outcomes


def _run() -> dict[str, str | None]:
    if getattr(sys, "frozen", False) or not sys.executable:
        raise OSError("this program cannot start Python")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_PASSED_ON)}
    environment |= {SWITCH: "0", ALLOW_UNTESTED: "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= dict.fromkeys(("PYTHONOPTIMIZE", "PYTHONWARNINGS", "PYTHONINSPECT"), "")
    # The script's folder comes first, and may hold a `profile.py` or the like of the user's.
    first, *paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
    homes = [str(torch_folder().parent), str(Path(__file__).parent.parent)]
    environment["PYTHONPATH"] = os.pathsep.join([first] * (first in homes) + paths + homes)
    command = [sys.executable, "-P", "-m", f"{__package__}._proof.self_check"]
    result = subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
        timeout=_TIMEOUT,
    )
    return dict(json.loads(result.stdout.strip().rpartition("\n")[2]))


def _cache_key() -> str:
    """It changes with Python, with torch's build or the code that we depend on, and with ours."""
    build = vars(sys.modules["torch.version"])
    key = hashlib.sha256(repr([sys.version, build["__version__"], build["git_version"]]).encode())
    key.update("".join(map(fingerprint, recorded())).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        key.update(path.read_bytes())
    return key.hexdigest()[:20]
