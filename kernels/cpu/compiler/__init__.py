"""From Python functions to cached machine code. All use of Numba's compiler API is here."""
