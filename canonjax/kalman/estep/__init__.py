"""The E-step by three routes, and the information matrix that follows from it. Data are z = [y, u]."""
