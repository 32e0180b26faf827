"""Rows for `x[key] = value`. Each function assigns to a copy, or to an array of its own."""

import numpy as np

from op_table.cases import case


def put(key):
    def fn(x, value):
        x = x + 0 * value.sum()  # a Tensor, whichever of the two is one
        x[key(x) if callable(key) else key] = value
        return x

    return fn


def leaky(x, slope):
    h = x + 0 * slope
    h[h < 0] *= slope
    h[h > 1] = np.log(h[h > 1] - 1)
    return h


def recurrence(x):
    out = np.zeros_like(x)
    for i in range(len(x)):
        out[i] = np.tanh(out[i - 1] + x[i])
        out[i][0] += x[i, 1]
    return out


def through_views(x):
    h = 2 * x
    early, column = h[1:], h.T[0]
    column[1] = h[0, 1] ** 2
    h[x[:, 0].argmax()][1:] = np.sin(x[0, 0])
    return h[1:] * early


def counted(x):
    h, labels = x * x, x.argmax(axis=1)
    h[np.arange(len(x)), labels] -= 1
    h[0, labels] += x[:, 0]
    return h


ROWS = {
    "setitem": [
        case(put(1), (3, 2), (2,)),
        case(put(np.s_[::-2, None, 1:]), (3, 4), (1, 1, 1, 3)),
        case(put(...), (3, 2), ()),
        case(put(np.s_[:0]), (3, 2), (2,)),
        case(put([2, 0, 2]), (3, 2), (3, 2)),
        case(put(np.array([True, False, True])), (3, 2), (2, 2)),
        case(put(lambda x: x < 0), (3, 4), ()),
        case(put(lambda x: x[:, 0] < 0), (4, 2), (2,)),
        case(put(lambda x: np.s_[..., x[0, 1] < 0]), (2, 2, 4), ()),
        case(put(lambda x: np.s_[x[:, 0] < 0, 1]), (4, 2), ()),
        case(put(lambda x: x.argmax(axis=0)), (2, 4), (4, 4)),
        case(put(lambda x: x.argmax(axis=0)), (3, 2), ()),
        case(leaky, (3, 4), ()),
        case(recurrence, (4, 2)),
        case(through_views, (3, 2)),
        case(counted, (4, 3)),
    ]
}
