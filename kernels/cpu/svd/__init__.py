"""The batched singular value and polar decompositions: one matrix per vector lane."""
