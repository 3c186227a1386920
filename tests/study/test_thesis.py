import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import as_numpy, riccati

import canonjax as cj


@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_each_system_is_in_its_form_and_has_the_printed_filter(k):
    experiment = cj.thesis.experiment(k)
    s, P = as_numpy(experiment.model), riccati(experiment.model)
    Sigma_e = s.H @ P @ s.H.T + s.R
    assert_allclose(Sigma_e, experiment.Sigma_e, atol=1e-4)
    assert_allclose(s.F @ P @ s.H.T @ np.linalg.inv(Sigma_e), experiment.K, atol=1e-4)
    assert cj.to_form(experiment.model, experiment.form) is experiment.model
    assert cj.forms.parameter_set(experiment.model, "B").form() == experiment.form


def test_there_are_four_experiments():
    with pytest.raises(ValueError, match="k must be 1, 2, 3 or 4, found 5"):
        cj.thesis.experiment(5)
