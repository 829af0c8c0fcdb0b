"""Convolution with bias, residual, ReLU and pooling fused, and its gradients."""
