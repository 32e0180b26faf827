"""Finding a faulty line by mending it: try small edits, and keep what makes every answer right.

search.py       `find_repair`: which edit to try next, and when to believe one
answers.py      what a judge tells the search
version.py      which statements can be to blame, and the constants that would right them
source.py       the user's functions as text, recompiled in memory
observation.py  the values that each expression and variable had
edits/          the edits to try
kinds.py        what to call the mistake that an edit undoes
doubts.py       edits that are right in this call, and may not be what was meant
sandbox.py      what edited code is kept from doing
"""

from tinygrad_mlp.check.repair.answers import Answer, Judge
from tinygrad_mlp.check.repair.search import Edit, Repair, find_repair

__all__ = ["Answer", "Edit", "Judge", "Repair", "find_repair"]
