"""Convolution as an implicit matrix product, with its two gradients."""
