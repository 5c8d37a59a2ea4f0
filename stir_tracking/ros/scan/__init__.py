"""Components of the `scan_target`, `follower` and `simulated_arm` nodes."""
