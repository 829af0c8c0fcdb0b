"""Maps of a table in a few dimensions: `TSNE` and `UMAP`.

Their arithmetic is in our kernels and in NumPy's own loops. A BLAS or a torch op could round
differently on another number of threads, and a map magnifies any difference.
"""
