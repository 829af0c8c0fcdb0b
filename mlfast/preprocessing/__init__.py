"""From raw tables, images and text to what `Trainer` and `PCA` take."""

from mlfast.preprocessing.images.preprocessor import ImagePreprocessor
from mlfast.preprocessing.images.statistics import channel_stats
from mlfast.preprocessing.tabular.categories import CategoricalEncoder
from mlfast.preprocessing.tabular.filters import ConstantFilter, IQRFilter
from mlfast.preprocessing.tabular.missing import Imputer, drop_missing, missing_report
from mlfast.preprocessing.tabular.preprocessor import TablePreprocessor
from mlfast.preprocessing.tabular.scalers import MinMaxScaler, StandardScaler
from mlfast.preprocessing.text.cleaning import clean_text, normalize_text
from mlfast.preprocessing.text.dataset import TextDataset
from mlfast.preprocessing.text.subwords import SubwordTokenizer
from mlfast.preprocessing.text.words import WordTokenizer

__all__ = [
    "CategoricalEncoder",
    "ConstantFilter",
    "IQRFilter",
    "ImagePreprocessor",
    "Imputer",
    "MinMaxScaler",
    "StandardScaler",
    "SubwordTokenizer",
    "TablePreprocessor",
    "TextDataset",
    "WordTokenizer",
    "channel_stats",
    "clean_text",
    "drop_missing",
    "missing_report",
    "normalize_text",
]
