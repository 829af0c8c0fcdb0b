"""`SubwordTokenizer`, on SentencePiece."""

import functools
import io
import numbers
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from sklearn.utils.validation import check_is_fitted

from mlfast.extras import require
from mlfast.preprocessing.text.strings import one_or_many
from mlfast.preprocessing.text.tokenizer import Tokenizer
from mlfast.sklearn_internals import Interval, StrOptions

_SPACE_MARK = "▁"  # SentencePiece's own stand-in for a space, which it would decode as one
_PRIVATE_USE = range(0xF0000, 0x10FFFE)
_LOSSLESS = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "byte_fallback": True,
    "required_chars": _SPACE_MARK,  # however rare spaces are: in bytes they would decode as marks
}
_SWAPPED = str.maketrans(f" {_SPACE_MARK}", f"{_SPACE_MARK} ")
# Before 0.2.3, SentencePiece ends the process on a word of 65,536 characters. Normalising can make
# a text several times longer.
_SENTENCE = re.compile(r"(.{1,4096})(?: |\Z)|(.{4096})", re.DOTALL)
_RESERVED = re.compile(f"[{_SPACE_MARK}▅]")  # SentencePiece skips a text that has the second


def _sentences(texts: list[str]) -> Iterator[str]:
    """The texts in short parts to learn from, cut at spaces where there are any."""
    for text in texts:
        yield from map("".join, _SENTENCE.findall(_RESERVED.sub(" ", text)))


def _check_unicode(texts: list[str]) -> None:
    for position, text in enumerate(texts):
        if not text.isascii() and (lone := re.search("[\ud800-\udfff]", text)):
            raise ValueError(
                f"texts must be valid Unicode, got {lone[0]!r} at position {position}: "
                "read them in their own encoding"
            )


def _explained(error: Exception, vocab_size: int) -> Exception:
    """SentencePiece's complaint about the size, in plain words."""
    if most := re.search(r"too high.*<= (\d+)", str(error)):
        return ValueError(
            f"vocab_size={vocab_size} is too large for these texts: use at most {most[1]}"
        )
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
        return ValueError(
            f"vocab_size={vocab_size} is too small for these texts: use at least {least[1]}"
        )
    return ValueError(f"SentencePiece cannot learn vocab_size={vocab_size} pieces: {error}")


class SubwordTokenizer(Tokenizer):
    """Split texts into the pieces of a SentencePiece model, which it trains or opens.

    Parameters
    ----------
    vocab_size : int
        The number of ids. They include padding, the unknown piece and, if lossless, the 256 bytes.
    model_type : {"unigram", "bpe"}
    lossless : bool
        Whether every text decodes to itself. Otherwise texts are normalised as SentencePiece does
        by default, and rare characters are unknown.
    max_length : int, optional
        Cut each text's ids to this many.

    Attributes
    ----------
    model_ : bytes
        The contents of a .model file.
    vocab_size_, pad_id_, unknown_id_ : int
        An opened model without a padding piece gets one more id for it.

    Examples
    --------
    >>> tokenizer = SubwordTokenizer(270).fit(["low lower lowest", "new newer newest"])
    >>> tokenizer.decode(tokenizer.encode("x²  ½"))
    'x²  ½'
    """

    _constraints: ClassVar = {
        "vocab_size": [Interval(numbers.Integral, 3, None, closed="left")],
        "model_type": [StrOptions({"unigram", "bpe"})],
        "lossless": ["boolean"],
        "max_length": [Interval(numbers.Integral, 1, None, closed="left"), None],
    }

    def __init__(
        self,
        vocab_size: int = 8000,
        *,
        model_type: str = "unigram",
        lossless: bool = True,
        max_length: int | None = None,
    ) -> None:
        self.vocab_size = vocab_size
        self.model_type = model_type
        self.lossless = lossless
        self.max_length = max_length

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, max_length: int | None = None) -> Self:
        """Open a SentencePiece .model file. It encodes as it does in SentencePiece."""
        tokenizer = cls(lossless=False, max_length=max_length)
        tokenizer._check_parameters()
        try:
            tokenizer._adopt(Path(path).read_bytes())
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{path} is not a SentencePiece model: {error}") from error
        return tokenizer.set_params(vocab_size=len(tokenizer._processor))

    def tokenize(self, text: str | Iterable[str]) -> Any:
        """Return the pieces of a text as a list, or a list of those of many texts."""
        check_is_fitted(self)
        pieces = self._processor.id_to_piece
        return one_or_many(lambda texts: [*map(pieces, self._encode(texts))], text)

    @staticmethod
    def _open(model: bytes) -> Any:
        processor = require("sentencepiece", "text").SentencePieceProcessor()
        processor.load_from_serialized_proto(model)
        return processor

    @functools.cached_property
    def _processor(self) -> Any:
        return self._open(self.model_)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_processor"}

    def _adopt(self, model: bytes) -> None:
        processor = self._processor = self._open(model)
        self.model_, self.unknown_id_ = model, processor.unk_id()
        self.pad_id_ = processor.pad_id() if processor.pad_id() >= 0 else len(processor)
        self.vocab_size_ = max(len(processor), self.pad_id_ + 1)

    def _learn(self, texts: list[str]) -> None:
        _check_unicode(texts)
        model = io.BytesIO()
        try:
            require("sentencepiece", "text").SentencePieceTrainer.train(
                sentence_iterator=_sentences(texts),
                model_writer=model,
                vocab_size=self.vocab_size,
                model_type=self.model_type,
                max_sentence_length=1 << 30,  # longer ones would be skipped in silence
                pad_id=0,
                unk_id=1,
                bos_id=-1,
                eos_id=-1,
                minloglevel=2,
                **(_LOSSLESS if self.lossless else {}),
            )
        except (RuntimeError, ValueError) as error:
            raise _explained(error, self.vocab_size) from None
        self._adopt(model.getvalue())

    def _encode(self, texts: list[str]) -> list[list[int]]:
        try:
            rows = self._processor.encode(texts, num_threads=torch.get_num_threads())
        except (RuntimeError, TypeError, UnicodeError):
            _check_unicode(texts)
            raise
        if self.lossless:
            for position in [index for index, text in enumerate(texts) if _SPACE_MARK in text]:
                rows[position] = self._encode_with_marks(texts[position])
        return rows

    @property
    def _swaps_spaces(self) -> bool:
        """Whether the model has no piece for a space, as some saved in format 1 do not.

        It spells a space in the bytes of the mark, so we spell a mark in that of a space.
        """
        return self.lossless and self._processor.piece_to_id(_SPACE_MARK) == self.unknown_id_

    def _bytes_of(self, character: str) -> list[int]:
        return self._processor.piece_to_id([f"<0x{byte:02X}>" for byte in character.encode()])

    def _encode_with_marks(self, text: str) -> list[int]:
        """Spell each mark in bytes, by letting an unknown character hold its place."""
        stand_in = next(
            character
            for character in map(chr, _PRIVATE_USE)
            if character not in text and self._processor.piece_to_id(character) == self.unknown_id_
        )
        ids = self._processor.encode(text.replace(_SPACE_MARK, stand_in))
        mark = self._bytes_of(" " if self._swaps_spaces else _SPACE_MARK)
        held, result = self._bytes_of(stand_in), list[int]()
        for token in ids:
            result.append(token)
            if result[-len(held) :] == held:
                result[-len(held) :] = mark
        return result

    def _decode(self, ids: list[int]) -> str:
        text = self._processor.decode(ids) if ids else ""
        return text.translate(_SWAPPED).removeprefix(" ") if self._swaps_spaces else text
