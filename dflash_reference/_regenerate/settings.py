"""How the answers are made, and the checks on that which need neither torch nor a server."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from .._config import DTYPES, DType, check_sampling, check_setting, flag, plain
from .._errors import InputError

MAX_NEW_TOKENS = 2048
DEFAULT_DTYPE = "default_dtype"  # in the journal of a run that began without --dtype


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    seed: int
    thinking: bool | None

    def __post_init__(self) -> None:
        check_setting("max_new_tokens", self.max_new_tokens, minimum=1)
        check_sampling(self.temperature, self.top_p, self.top_k, self.seed)

    def stored(self) -> dict[str, Any]:
        return {name: plain(value) for name, value in vars(self).items()}


@dataclass(frozen=True)
class InProcess:
    target: str
    batch_size: int = 32
    device: str | None = None
    dtype: DType | None = None
    trust_remote_code: bool = False
    allow_slow_kernels: bool = False

    def __post_init__(self) -> None:
        check_setting("batch_size", self.batch_size, minimum=1)
        check_setting("dtype", self.dtype, choices=DTYPES)

    @property
    def writer(self) -> dict[str, Any]:
        folder = os.path.expanduser(self.target)
        name = os.path.realpath(folder) if os.path.isdir(folder) else self.target
        return {"server": False, "target": name, "model": None, "dtype": self.dtype}


@dataclass(frozen=True)
class Served:
    target: str
    server: str
    model: str | None = None
    concurrency: int = 64
    timeout: float = 600.0
    retries: int = 5

    def __post_init__(self) -> None:
        check_setting("server", self.server)
        check_setting("model", self.model)
        check_setting("concurrency", self.concurrency, minimum=1)
        check_setting("timeout", self.timeout, above=0)
        check_setting("retries", self.retries, minimum=0)

    @property
    def served_name(self) -> str:
        return self.model or self.target

    @property
    def writer(self) -> dict[str, Any]:
        """Not the address: a server may move."""
        return {"server": True, "target": self.target, "model": self.served_name, "dtype": None}


def choose_engine(target: str, **options: Any) -> InProcess | Served:
    """An option that is None or False was not given. One for the other engine is refused."""
    check_setting("target", target)
    given = {
        name: plain(value)
        for name, value in options.items()
        if value is not None and value is not False
    }
    kind = Served if "server" in given else InProcess
    if stray := sorted(given.keys() - {field.name for field in dataclasses.fields(kind)}):
        problem = "has no effect with" if kind is Served else "needs"
        raise InputError(f"{flag(stray[0])} {problem} --server")
    return kind(target, **given)
