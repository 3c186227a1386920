"""The four systems of Papadopoulos (2009), section 4.3.

The numbers are those of *Identification of Linear Systems in Canonical Form with the EM Algorithm*, MSc thesis,
Technical University of Crete. Each has Q = q I and R = r I.
"""

from typing import Any, NamedTuple

import numpy as np

from canonjax.arrays import as_count
from canonjax.forms.canonical import type3
from canonjax.forms.form import Form
from canonjax.model import Model

# fmt: off
_PRINTED: dict[int, dict[str, Any]] = {
    1: {
        "indices": (3, 0), "q": 1, "r": 1,
        "F": [[0, 1, 0], [0, 0, 1], [-0.2, 0.1, -0.1]],
        "H": [[1, 0, 0], [0.3, 0.3, 0]],
        "K": [[-0.1328, 0.4867], [0.0601, -0.0158], [-0.1589, 0.0163]],
        "Sigma_e": [[3.7552, 0.7927], [0.7927, 1.4125]],
    },
    2: {
        "indices": (2, 2, 2), "q": 1, "r": 1,
        "F": [[0, 1, 0, 0, 0, 0], [0.1, 0.2, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0],
              [-0.2, 0.1, 0.2, -0.3, 0, 0], [0, 0, 0, 0, 0, 1], [0.2, 0.1, -0.1, 0.3, -0.2, -0.1]],
        "H": [[1, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0]],
        "K": [[0.0705, 0.001, 0.0024], [0.0812, 0.0002, 0.0008], [0.0295, -0.1176, 0.0119],
              [-0.1359, 0.1715, -0.0061], [0.0379, 0.1155, -0.0409], [0.1456, -0.1126, -0.1268]],
        "Sigma_e": [[3.0358, -0.0017, 0.0293], [-0.0017, 3.1347, -0.1088], [0.0293, -0.1088, 3.1487]],
    },
    3: {
        "indices": (1, 1, 1), "q": 2, "r": 2,
        "F": [[0.1, 0, 0], [0.2, -0.1, 0], [-0.2, 0.1, -0.1]],
        "H": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        "K": [[0.0501, 0.0002, -0.0002], [0.1, -0.0501, 0.0001], [-0.0998, 0.0507, -0.0509]],
        "Sigma_e": [[4.01, 0.02, -0.02], [0.02, 4.05, -0.05], [-0.02, -0.05, 4.0602]],
    },
    4: {
        "indices": (3, 0, 0, 3), "q": 1, "r": 2,
        "F": [[0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0], [0.1, 0.2, -0.3, 0, 0, 0],
              [0, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 1], [-0.1, 0.3, -0.1, 0.2, -0.2, 0.1]],
        "H": [[1, 0, 0, 0, 0, 0], [0.4, 0.3, 0, 0, 0, 0], [0.3, 0.2, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0]],
        "K": [[-0.1474, 0.2332, 0.1506, -0.0054], [0.0985, -0.0143, -0.0062, 0.0024], [-0.0053, 0.068, 0.0451, -0.0011],
              [-0.0399, -0.0006, -0.0017, 0.0046], [0.118, 0.0174, 0.0155, -0.079], [-0.0865, 0.0564, 0.0347, 0.1121]],
        "Sigma_e": [[4.9479, 1.0718, 0.8128, 0.1028], [1.0718, 2.581, 0.423, 0.0314],
                    [0.8128, 0.423, 2.3091, 0.0244], [0.1028, 0.0314, 0.0244, 5.2295]],
    },
}
# fmt: on


class Experiment(NamedTuple):
    """A system, its Type III form, and its predictor gain and innovation covariance as printed, to four decimals."""

    model: Model
    form: Form
    K: np.ndarray
    Sigma_e: np.ndarray


def experiment(k: int) -> Experiment:
    """Experiment k of the thesis, for k from 1 to 4."""
    if as_count("k", k) not in _PRINTED:
        raise ValueError(f"k must be 1, 2, 3 or 4, found {k!r}")
    printed = _PRINTED[int(k)]
    F, H = printed["F"], printed["H"]
    model = Model(F, H, printed["q"] * np.eye(len(F)), printed["r"] * np.eye(len(H)))
    return Experiment(model, type3(printed["indices"]), np.array(printed["K"]), np.array(printed["Sigma_e"]))
