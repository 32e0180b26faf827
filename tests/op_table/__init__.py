"""One row for each op and each supported NumPy function. The generic tests run every row.

A row is a name and its cases. A case is a function of float arrays and the shapes to call it
with; masks and indices are constants in the function, or computed from its arguments. The oracle
is the same function on plain ndarrays, unless the case names another because it calls the library.

    for case in CASES:
        arrays = case.inputs(seed=0)
        case.fn(*map(tg.Tensor, arrays))  # equals case.expected(*arrays)
"""

from dataclasses import replace

from op_table import arrays, assignments, basics, linalg, special

TABLE = {}
for family in (basics, arrays, assignments, linalg, special):  # a later one may add to a row
    for name, cases in family.ROWS.items():
        row = TABLE.setdefault(name, [])
        row += [replace(one, id=f"{name}-{k}") for k, one in enumerate(cases, len(row))]
CASES = [one for cases in TABLE.values() for one in cases]
