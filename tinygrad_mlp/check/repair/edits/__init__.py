"""The small edits that the search tries. Each undoes a slip, and costs more the rarer that is.

Costs only order the search: about 1 for a sign or a factor, 2 for a wrong variable or a missing
derivative, 3 and more for a whole term. Whether an edit is right is up to the judges.

expression.py   an expression that ran, and how to put text in its place
rewrites.py     what was written wrongly
omissions.py    what was left out
statements.py   assignments, the order of statements, and missing ones
amounts.py      a fitted number, written in the user's own variables
derivatives.py  the textbook derivatives, as formulas to try and as numbers to recognize
"""
