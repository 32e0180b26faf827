"""From a Python function to fast code, knowing only array primitives. In order:

trace.py       run the function on tracers, which note down a straight-line Program (program.py)
simplify.py    remove repeated, useless and dead steps
keys.py        what an index does to an array's axes and strides
canonical.py   make casts and axes explicit, so that back ends meet few cases
batch_axis.py  find the axis along which each array lists the rows of the batch
sharding.py    cut the batch into parts for different cores (for native code only)
layout.py      choose how each array lies in memory
tasks.py       group the steps into the units that a back end runs
memory.py      give each array its place in one arena
numpy_source.py, native/   the two back ends
executable.py  the result, kept by the program's structure

printer/ writes a Program for people to read.
"""
