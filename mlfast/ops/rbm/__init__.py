"""Ops for restricted Boltzmann machines."""
