"""The life of a model in the daemon: updates, trials, drift and retraining."""
