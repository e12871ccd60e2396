"""The simplex method for small linear programs, in integers so that no pivot is lost to rounding."""

from fractions import Fraction

import numpy as np

_UNIT = 10**9
_PENALTY = 10**100
_integers = np.vectorize(lambda value: round(value * _UNIT), otypes=[object])


def minimize(cost: np.ndarray, equations: np.ndarray, totals: np.ndarray) -> np.ndarray | None:
    """Return the x >= 0 with `equations @ x == totals` for which `cost @ x` is least, or None if there is none.

    No cost or total may be negative. It starts from one artificial variable an equation, which a penalty drives out.
    """
    rows, columns = equations.shape
    table = _integers(np.column_stack([equations, totals]))
    table = np.vstack([table, _integers(np.r_[cost, 0]) - _PENALTY * table.sum(0)])
    basis, divisor = list(range(-rows, 0)), 1
    # Taking the first column and row that will do is Bland's rule, which can't cycle.
    while (improving := np.flatnonzero(table[-1, :-1] < 0)).size:
        column = table[:, improving[0]]
        row = min(np.flatnonzero(column > 0), key=lambda row: (Fraction(table[row, -1], column[row]), basis[row]))
        pivot = table[row]
        table = (table * column[row] - np.outer(column, pivot)) // divisor
        table[row], basis[row], divisor = pivot, improving[0], column[row]
    values = {variable: total / divisor for variable, total in zip(basis, table[:-1, -1], strict=True) if total}
    return None if min(values, default=0) < 0 else np.array([values.get(variable, 0) for variable in range(columns)])
