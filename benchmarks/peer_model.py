"""A form as a statsmodels MLEModel: the same free entries, Cholesky factors of Q and R, and a stationary start."""

import warnings

import numpy as np
from statsmodels.tsa.statespace.mlemodel import MLEModel


class FormModel(MLEModel):
    def __init__(self, y, F, H):
        """F and H hold NaN where an entry is free."""
        super().__init__(y, k_states=len(F), initialization="stationary")
        self["selection"] = np.eye(len(F))
        self.templates = {"transition": F, "design": H}
        self.triangles = {"state_cov": np.tril_indices(len(F)), "obs_cov": np.tril_indices(len(H))}

    def update(self, params, **options):
        params = super().update(params, **options)
        for name, template in self.templates.items():
            matrix, free = template.astype(params.dtype), np.isnan(template)
            matrix[free], params = params[: free.sum()], params[free.sum() :]
            self[name] = matrix
        for name, (rows, columns) in self.triangles.items():
            root = np.zeros((rows[-1] + 1,) * 2, params.dtype)
            root[rows, columns], params = params[: len(rows)], params[len(rows) :]
            self[name] = root @ root.T

    def params_of(self, F, H, Q, R):
        free = [np.asarray(matrix)[np.isnan(t)] for matrix, t in zip((F, H), self.templates.values(), strict=True)]
        roots = [np.linalg.cholesky(cov)[lower] for cov, lower in zip((Q, R), self.triangles.values(), strict=True)]
        return np.concatenate(free + roots)

    def maximise(self, start, **options):
        """BFGS, with nothing computed afterwards."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self.fit(start, method="bfgs", maxiter=2000, disp=False, return_params=True, **options)
