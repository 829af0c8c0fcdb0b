"""The steps of t-SNE and UMAP, in float32. No result depends on the thread count."""
