"""Import this module in place of calling `enable()`.

It counts as the first `enable()` whenever it comes, so that a `disable()` takes back its own.
"""

from . import _REGISTRY, _users

__all__: list[str] = []

_REGISTRY.add_user(_REGISTRY.checked_options(), _users.caller(), is_automatic=True)
