"""The rate of `regenerate`, through the public function of whichever checkout is on the path."""

import importlib
from pathlib import Path
from typing import Any

from worker import Link

import dflash_reference


def measure(
    link: Link, name: str, target: Path, data: Path, out: Path, settings: dict[str, Any]
) -> None:
    """The others stay stopped until this process is gone, as its KV cache may fill the card."""
    for slow_import in ("transformers.modeling_utils", "transformers.models.auto.modeling_auto"):
        importlib.import_module(slow_import)
    link.request("stop_others")
    result = dflash_reference.regenerate(target, data, out, **settings)
    print(result)
    if result.remaining:
        raise RuntimeError(f"{result.remaining} rows have no answer")
    link.record(f"{name}: tokens/s", result.new_tokens / result.seconds)
