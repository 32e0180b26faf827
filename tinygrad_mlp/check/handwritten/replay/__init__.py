"""A loss is recorded, read as a network of activations and layers, and replayed with noise."""
