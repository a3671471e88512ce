"""Scores the predictors on a log of errors."""
