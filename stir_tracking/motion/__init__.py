"""Motion prediction, scan target generation, and an example arm follower."""
