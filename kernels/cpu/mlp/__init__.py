"""Whole training steps of a multilayer perceptron."""
