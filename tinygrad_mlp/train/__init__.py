"""Training: `fit` for a whole run, `compile_step` for a loop of your own."""
