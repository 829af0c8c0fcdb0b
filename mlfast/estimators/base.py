"""What the estimators share of scikit-learn's protocol."""

from typing import Any

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from mlfast.sklearn_internals import Estimator


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Names its outputs after its class, and keeps float32 as float32."""

    _accepts_sparse = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = self._accepts_sparse
        return tags
