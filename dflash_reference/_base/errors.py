import contextlib
import errno
import textwrap
from collections.abc import Iterator


class InputError(ValueError):
    """A setting, file or device cannot be used. The message is one line and names the cause."""


class RunError(Exception):
    """A failure whose message holds the cause and the remedy, so no traceback is shown."""


class WriteError(RunError, OSError):
    pass


class Terminated(SystemExit):
    """A signal asked the process to stop. `code` is the status that a shell gives it."""


def one_line(error: BaseException) -> str:
    """Shorten another library's message, so that ours can quote it."""
    return textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__


@contextlib.contextmanager
def writing(what: str) -> Iterator[None]:
    """Turn an `OSError` into a `WriteError` that names what was written, and the remedy."""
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
