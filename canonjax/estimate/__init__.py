"""From data to a model: subspace estimates, EM, scoring, autodiff and order selection."""
