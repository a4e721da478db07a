"""Fitting a model to a pipeline's rows, and measuring how well one does."""
