"""Kernels for restricted Boltzmann machines."""
