"""Programs given as text, which are run the way a notebook runs a cell."""

import linecache
from itertools import count

_NUMBERS = count(1)


def typed(source, names=None):
    """The global variables that `source` leaves behind."""
    name, namespace = f"<cell-{next(_NUMBERS)}>", {"__name__": "__main__", **(names or {})}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
    return namespace
