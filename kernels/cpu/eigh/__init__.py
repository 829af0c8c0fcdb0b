"""The batched symmetric eigensolver: one matrix per vector lane."""
