"""Objects that OPS stores as their nearest stock class, so that stock OPS opens the file."""

from __future__ import annotations

from typing import Any, ClassVar, SupportsIndex


class StoredAsStock:
    """Makes both OPS formats record ``stock_class`` instead of the actual class.

    They identify a class by ``obj.__class__``, and one unknown name prevents a SimStore file from
    opening. ``to_dict`` must return what ``stock_class.from_dict`` accepts. ``type`` and
    ``isinstance`` still see the actual class. List this base last: OPS selects a store by the first
    base.
    """

    stock_class: ClassVar[type]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.stock_class

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The default would make copies and pickles instances of the stock class.
        return _create_instance, (type(self),), self.__dict__


def _create_instance(cls: type) -> object:
    return object.__new__(cls)
