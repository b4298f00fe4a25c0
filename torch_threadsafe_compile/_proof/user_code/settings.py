"""The options of one check, and what is wrong with bad ones."""

import inspect
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    threads: int
    timeout: float | None
    rtol: float | None
    atol: float | None

    def __post_init__(self) -> None:
        if type(self.threads) is not int:
            raise TypeError(f"threads must be a whole number, not {self.threads!r}")
        if self.threads < 2:
            raise ValueError(f"threads must be at least 2, not {self.threads}")
        for name in ("timeout", "rtol", "atol"):
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise TypeError(f"{name} must be a number or None, not {value!r}")
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}")
        if self.timeout == 0:
            raise ValueError("timeout must be above 0 seconds. Leave it out for the default.")
        if (self.rtol is None) != (self.atol is None):
            raise ValueError("Give both rtol and atol, or neither, as for torch.testing.")


def check_callable(function: object, keywords: dict[str, object]) -> None:
    if not callable(function):
        raise TypeError(
            f"check_threads needs a callable, not a {type(function).__name__}. "
            "Write check_threads(function, x), not check_threads(function(x))."
        )
    if keywords:
        raise TypeError(
            f"check_threads has no option {', '.join(keywords)}: it takes threads, timeout, rtol "
            "and atol. Give your function its keywords with functools.partial."
        )


def check_has_run(result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()  # or Python warns that it was never awaited
    elif not (inspect.isgenerator(result) or inspect.isasyncgen(result)):
        return
    raise TypeError(
        f"The function returned a {type(result).__name__}, whose code has not run. "
        "Pass a function that runs it to its end, with list() or asyncio.run()."
    )
