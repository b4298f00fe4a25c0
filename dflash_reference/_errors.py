import textwrap


class InputError(ValueError):
    """A setting, file or device cannot be used. The message is one line and names the cause."""


def one_line(error: BaseException) -> str:
    """Another library's message, short enough to quote."""
    return textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__
