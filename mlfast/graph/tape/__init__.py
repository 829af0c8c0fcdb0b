"""Records the forward and the backward pass of many layers, so that each runs as one program."""
