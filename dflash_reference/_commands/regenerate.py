"""`regenerate`: have the target rewrite a dataset's answers."""

from typing import Any

from .._base.errors import RunError
from .._regenerate.regenerator import Regenerator
from .._regenerate.summary import Regeneration
from .._settings.regenerate import RegenerateConfig
from .flags import command, flags_of, takes


@takes(RegenerateConfig)
def regenerate(config: RegenerateConfig) -> Regeneration:
    """Have the target rewrite the answers in `data`, and write them to `out` for `train`.

    The same call goes on after an interruption, and asks again for the result's `remaining` rows.
    `on_row` gets the number of rows done, and their total, in the calling thread.
    """
    return Regenerator(config).run()


@command("regenerate", "have the target rewrite a dataset's answers", flags_of(RegenerateConfig))
def main(**flags: Any) -> None:
    from .._report.console import ProgressDisplay

    with ProgressDisplay("row") as display:
        result = regenerate(**flags, on_row=display.count)
    print(result, flush=True)
    if result.rewritten:
        print(f"The answers are in {result.out}", flush=True)
    if result.remaining:
        raise RunError(f"{result.remaining:,} row(s) remain. Remedy: run the same command again")
    if result.refused_all_tools:
        raise RunError(
            "every row with tools was refused. Remedy: remove the cause that the summary names, "
            "and run the same command again"
        )
