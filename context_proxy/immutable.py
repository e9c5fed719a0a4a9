"""Values that are never changed once they are made are frozen `msgspec.Struct`s, and `replace` gives a changed copy.

A turn makes hundreds of them. A struct is made, compared and copied in C, where a dataclass runs Python for each.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dataclasses import replace  # mypy checks the fields that are given to this one, a struct's too
else:
    from msgspec.structs import replace

__all__ = ["replace"]
