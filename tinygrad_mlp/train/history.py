"""The record of a training run."""

from dataclasses import dataclass, field


@dataclass(repr=False)
class History:
    """What `fit` returns, and hands to a callback after each epoch.

    `curves` has one number per epoch under "loss", under each metric's name, and under the same
    names after "val_" if there was validation data. `history[name]` is short for that.
    """

    curves: dict[str, list[float]] = field(default_factory=lambda: {"loss": []})
    backend: str = "eager"  # what ran last
    reason: str | None = None  # if that is not native code, why
    best_epoch: int | None = None  # with `patience`: the position of the best epoch in the curves
    stopped_early: bool = False

    @property
    def loss(self) -> list[float]:
        """The mean training loss of each epoch."""
        return self.curves["loss"]

    @property
    def val_loss(self) -> list[float]:
        """The validation loss after each epoch; empty without validation data."""
        return self.curves.get("val_loss", [])

    def __getitem__(self, name: str) -> list[float]:
        return self.curves[name]

    def __repr__(self) -> str:
        last = "".join(f", {name}={curve[-1]:.4g}" for name, curve in self.curves.items() if curve)
        return f"History(epochs={len(self.loss)}{last}, backend={self.backend!r})"
