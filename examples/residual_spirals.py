"""A 50-layer residual network separates three spirals; the same layers without skips do not."""

import numpy as np

import tinygrad_mlp as tg

WIDTH, BLOCKS, EPOCHS = 16, 24, 100


class Block(tg.Module):
    """Two layers. The skip connection gives the gradient a straight road past them."""

    def __init__(self, rng: np.random.Generator, skip: bool) -> None:
        self.norm = tg.LayerNorm(WIDTH)
        self.layers = tg.MLP([WIDTH, WIDTH, WIDTH], activation="relu", seed=rng)
        self.skip = skip

    def forward(self, x: tg.Tensor) -> tg.Tensor:
        change = self.layers(self.norm(x))
        return x + change / BLOCKS if self.skip else change


def network(skip: bool) -> tg.Sequential:
    rng = np.random.default_rng(0)
    blocks = [Block(rng, skip) for _ in range(BLOCKS)]
    return tg.Sequential(tg.Dense(2, WIDTH, seed=rng), *blocks, tg.Dense(WIDTH, 3, seed=rng))


def main() -> None:
    x, y = tg.datasets.spirals(300, seed=0)
    x_test, y_test = tg.datasets.spirals(300, seed=1)
    for skip in (True, False):
        model = network(skip)
        optimizer = tg.Adam(model.parameters(), tg.CosineDecay(0.01, EPOCHS))
        # Block is our own code, which is compiled only when a back end is named.
        history = tg.fit(
            model, x, y, optimizer=optimizer, epochs=EPOCHS, batch_size=100, seed=0, backend="numpy"
        )
        depth = sum(isinstance(module, tg.Dense) for module in model.modules())
        print(
            f"{depth} layers {'with' if skip else 'without'} skips: loss {history.loss[-1]:.3f}, "
            f"held-out accuracy {np.mean(model.predict(x_test) == y_test):.1%}"
        )


if __name__ == "__main__":
    main()
