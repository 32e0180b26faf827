"""What a piece of Python code depends on, and whether any of it has changed.

The guard allows what it can inspect, and refuses the rest. If all that a function can read is
inspectable, and one run changes none of it except Tensors, then every later run does the same
until something watched changes. That is what makes it safe to compile.

mentions.py   the names that a function's bytecode uses
purity.py     what is known to be harmless, and `assume_pure`
classes.py    what a class gives its instances
vocabulary.py what has been mentioned so far
reach.py      the Guard: follows those names through objects
watch.py      notices a change in what was found, and can undo it
"""

from tinygrad_mlp.guard.purity import assume_pure
from tinygrad_mlp.guard.reach import Guard

__all__ = ["Guard", "assume_pure"]
