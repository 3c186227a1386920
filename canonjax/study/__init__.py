"""Error bars, Monte Carlo studies, validation and the thesis's systems."""
