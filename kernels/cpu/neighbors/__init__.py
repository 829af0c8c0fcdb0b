"""Nearest neighbours: a 16-bit product proposes, and float64 decides."""
