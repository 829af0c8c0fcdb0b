"""Statistics and normalisation of images."""
