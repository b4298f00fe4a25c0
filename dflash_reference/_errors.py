class InputError(ValueError):
    """A setting, file or device cannot be used. The message is one line and names the cause."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
