"""Filter, smoother, Riccati equation and lag sums."""
