"""Components of `Predictor`."""
