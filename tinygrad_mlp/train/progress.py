"""A progress bar that appears only when someone is waiting for it."""

import sys
import time
from typing import Any

from tinygrad_mlp.train.history import History

_PATIENCE = 1.0  # seconds


class Progress:
    """`wanted` is True, False, or None: for a long run in a terminal or a notebook."""

    def __init__(self, wanted: bool | None, epochs: int) -> None:
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._enabled = is_watched if wanted is None else wanted
        self._due = time.perf_counter() + (0 if wanted else _PATIENCE)
        self._epochs = epochs
        self._bar: Any = None
        self._told: set[str | None] = {None}

    def update(self, history: History, part_of_epoch: float = 0.0) -> None:
        if not self._enabled or time.perf_counter() < self._due:
            return
        done = len(history.loss) + part_of_epoch
        if self._bar is None:
            from tqdm.auto import tqdm

            layout = "{l_bar}{bar}| epoch {n:.0f}/{total} [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(total=self._epochs, initial=done, bar_format=layout)
        if history.reason not in self._told:
            self._told.add(history.reason)
            self._bar.write(f"Running on {history.backend!r}. {history.reason}", file=sys.stderr)
        latest = {name: curve[-1] for name, curve in history.curves.items() if curve}
        self._bar.set_postfix(latest, refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self, history: History) -> None:
        if self._bar is not None:
            self.update(history)
            self._bar.close()
