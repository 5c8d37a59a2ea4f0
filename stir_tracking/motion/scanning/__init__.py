"""Components of `Scanner`."""
