"""What the estimators share of scikit-learn's protocol."""

import functools
from typing import Any

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Names its outputs after its class, and keeps float32 as float32."""

    _accepts_sparse = True

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> list[str]:  # every fit asks, and reading a signature is slow
        return super()._get_param_names()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = self._accepts_sparse
        return tags
