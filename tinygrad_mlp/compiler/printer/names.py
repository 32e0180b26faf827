"""Names that can stand in source code, and do not collide."""

import keyword
import re
import unicodedata
from collections.abc import Iterable


class Namer:
    """Hands out names, each once."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = set(reserved)
        self._copies: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        """`wish`, or if that is taken `wish_2`, `wish_3`, ..."""
        name = wish
        while name in self.taken:
            self._copies[wish] = self._copies.get(wish, 1) + 1
            name = f"{wish}_{self._copies[wish]}"
        self.taken.add(name)
        return name


def identifier(text: str) -> str:
    """The nearest thing to `text` that can name a variable."""
    text = unicodedata.normalize("NFKC", text)  # as Python does, so equal names look equal
    name = "_".join("".join(c if f"_{c}".isidentifier() else " " for c in text).split())
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"v{name}"


def one_line(text: str) -> str:
    """`text` without line breaks or control characters, fit for a comment or a table."""
    return re.sub(" +", " ", "".join(c if c.isprintable() else " " for c in text))
