"""From a raw record to a fitted model, with nothing to choose."""

from typing import Any

import numpy as np

from canonjax.arrays import as_choice, as_count
from canonjax.estimate.fit import fit
from canonjax.estimate.result import Fit
from canonjax.estimate.subspace import subspace
from canonjax.forms.canonical import ljung
from canonjax.forms.indices import best_indices
from canonjax.records import as_records


def identify(
    y: Any, u: Any = None, *, order: int | None = None, noise: str | None = None, feedthrough: bool | None = None,
    delay: Any = None, criterion: str = "bic", max_order: int | None = None, offset: bool = True,
    progress: bool | None = None,
) -> Fit:  # fmt: skip
    """A maximum-likelihood fit whose order, feedthrough and form are found from the data, unless given."""
    import pandas as pd

    records = as_records(y, u)
    m, r, N = len(records.labels.outputs), len(records.labels.inputs), sum(records.lengths)
    cost = np.log(N) if as_choice("criterion", criterion, ("bic", "aic")) == "bic" else 2
    rows, models = [], []
    for n in range(1, (max_order or 10) + 1) if order is None else [as_count("order", order)]:
        for direct in (False, True)[: 1 + bool(r)] if feedthrough is None else [feedthrough]:
            try:
                models.append(subspace(y, n, u=u, feedthrough=direct, offset=offset, delay=delay))
            except ValueError:
                if not rows:
                    raise
                continue
            count = n * (2 * m + r) + m * r * direct + m * offset + m * (m + 1) // 2
            loglik = -N * np.linalg.slogdet(2 * np.pi * np.e * np.asarray(models[-1].R))[1] / 2
            rows.append({"order": n, "feedthrough": direct, "parameters": count, "loglik": loglik})
            rows[-1][criterion] = cost * count - 2 * loglik
    table = pd.DataFrame(rows).sort_values(criterion)
    best = models[table.index[0]]
    ends = np.cumsum(best_indices(best.F, best.H, best.P0))
    form = ljung(ends, noise=noise or "innovations", feedthrough=bool(table.feedthrough.iloc[0]))
    result = fit(y, form, u=u, offset=offset, delay=delay, progress=progress)
    return result.with_source(candidates=table.reset_index(drop=True))
