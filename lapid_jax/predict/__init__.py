"""Classify your own images from a few examples of each class."""

from lapid_jax.predict.predictor import Prediction, Predictor, learn

__all__ = ["Prediction", "Predictor", "learn"]
