"""The search behind `identify`."""
