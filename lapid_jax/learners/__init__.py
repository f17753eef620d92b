"""What fits one task: the inner loop of a config, and the classifier that is built on it."""
