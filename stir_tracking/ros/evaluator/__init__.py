"""Components of the `evaluator` node."""
