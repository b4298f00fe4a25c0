"""Wrap the function that Dynamo's C code calls when it has no compiled code for a frame."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._patch import require
from .edits import Layer


class WrapCallback(Layer):
    """`intercept(frame)` gives a context for each call, and may yield a result in its place.

    Dynamo finds a frame's caller by passing over the frames of its own file, and needs that for
    `disable(recursive=False)`. So there is no wrapt here, and our frame names that file.
    """

    def __init__(self, convert_frame: ModuleType, intercept: Callable[[Any], Any]) -> None:
        catcher = require(convert_frame, "CatchErrorsWrapper")
        require(catcher, "__call__")

        def wrapper(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            call = self.wrapped.__get__(instance, catcher)
            if not self.is_active():
                return call(*args, **kwargs)
            with intercept(args[0]) as result:
                return call(*args, **kwargs) if result is None else result

        wrapper.__code__ = wrapper.__code__.replace(
            co_filename=require(convert_frame, "__file__"), co_name=f"<{__name__}>"
        )
        super().__init__(catcher, "__call__", wrapper)
