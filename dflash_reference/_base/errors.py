import contextlib
import errno
import textwrap
from collections.abc import Iterator


class InputError(ValueError):
    """A setting, file or device cannot be used. The message is one line and names the cause."""


class RunError(Exception):
    """The message holds the cause and the remedy, so a traceback would add nothing."""


class WriteError(RunError, OSError):
    pass


class Terminated(SystemExit):
    """A signal, with the status that a shell gives it."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number
        super().__init__(self.status)


def one_line(error: BaseException) -> str:
    """Another library's message, short enough to quote."""
    return textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__


@contextlib.contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some space on that disk" if is_full else "check that disk and folder"
        failure = WriteError(f"cannot write {what}: {error.strerror or error}. Remedy: {remedy}")
        failure.errno = error.errno
        raise failure from error
