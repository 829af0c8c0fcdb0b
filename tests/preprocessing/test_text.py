import copy
import io
import pickle
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sentencepiece
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from torch.utils.data import ConcatDataset, DataLoader, Subset

import mlfast
from mlfast.preprocessing import (
    SubwordTokenizer,
    TextDataset,
    WordTokenizer,
    clean_text,
    normalize_text,
)

_words = [a + b + c for a in "bdklmnrst" for b in "aeiou" for c in ("", "ng", "st", "x")]
CORPUS = [" ".join(random.Random(seed).choices(_words, k=8)) + "." for seed in range(200)]
TOKENIZERS = pytest.mark.parametrize("unfitted", [WordTokenizer(), SubwordTokenizer(320)], ids=repr)


@pytest.fixture(scope="module", params=["unigram", "bpe"])
def subwords(request):
    return SubwordTokenizer(320, model_type=request.param).fit(iter([*CORPUS, "", "a▁b"]))


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("नमस्ते दुनिया।", "नमस्ते दुनिया"),
        ("Café déjà vu", "café déjà vu"),
        ("Cafe\u0301!", "café"),
        ("你好。", "你好"),
        ("می\u200cخواهم؟", "می\u200cخواهم"),
        ("«Straße», ΟΔΟΣ", "straße οδος"),
        ("It’s 'fine'...really,good\t3.5/5 👍🏽", "it's fine really good 3.5 5 👍🏽"),
        ("\ufeff ", ""),
        ("", ""),
    ],
)
def test_cleaning_keeps_letters_and_marks(text, cleaned):
    assert clean_text(text) == cleaned


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("-7, (-3.5), x=-2 or “–4”", "-7 -3.5 x -2 or –4"),
        ("−7 $-5 -$5 -€5", "−7 -5 -$5 -€5"),
        ("p = .05, r = -.5, 1e-5", "p .05 r -.5 1e-5"),
        ("气温-7度", "气温-7度"),
        ("covid-19, 3-5, 5%-7%, wait--2 - 1...5", "covid 19 3 5 5 7 wait 2 1 5"),
    ],
)
def test_cleaning_keeps_a_numbers_sign_and_point(text, cleaned):
    assert clean_text(text) == cleaned


def test_cleaning_options():
    assert clean_text("The Cat, too!", lowercase=False, stop_words=["THE", "too"]) == "Cat"
    assert clean_text("A  b!", remove_punctuation=False) == "a b!"
    assert clean_text(["This is not the best"], stop_words="english") == ["not best"]
    with pytest.raises(ValueError, match="'english' or a list"):
        clean_text("a", stop_words="the")


@given(st.text(st.characters(categories=["L", "M", "N", "P", "Z"])))
def test_cleaning_loses_no_letter(text):
    def letters(text):
        return [c for c in clean_text(text, remove_punctuation=False) if c.isalpha()]

    assert letters(clean_text(text)) == letters(text)


@pytest.mark.parametrize(
    ("text", "synonyms", "result"),
    [
        ("Really nice.", {"nice": "goodness"}, "Really goodness."),
        ("NICE, nicer, Venice", {"nice": "good"}, "good, nicer, Venice"),
        ("a b", {"a": "b", "b": "a"}, "b a"),
        ("New  York, new car", {"new": "old", "new york": "NYC"}, "NYC, old car"),
        ("C++ and c", {"c++": r"\1 \g<0>"}, r"\1 \g<0> and c"),
        ("don’t, Don", {"don": "x", "don't": "do not"}, "do not, x"),
        ("नमस्ते नमस", {"नमस": "x"}, "नमस्ते x"),
        ("cafe\u0301 cafe", {"café": "bar"}, "bar cafe"),
        ("", {}, ""),
    ],
)
def test_synonyms(text, synonyms, result):
    assert normalize_text(text, synonyms) == result


def test_synonyms_that_differ_in_case():
    with pytest.raises(ValueError, match="to both"):
        normalize_text("us", {"US": "America", "us": "we"})
    assert normalize_text(["US, us"], {"US": "America"}, ignore_case=False) == ["America, us"]


def test_words():
    tokenizer = WordTokenizer(min_count=2).fit(["b a b", "B, c a"])
    assert tokenizer.tokens_ == ["<pad>", "<unk>", "b", "a"]
    assert tokenizer.encode(["A c b", "", "<pad>"]) == [[3, 1, 2], [], [1, 1, 1]]
    assert tokenizer.decode(tokenizer.transform(["a c", "b"])) == ["a <unk>", "b"]
    assert tokenizer.tokenize("नमस्ते दुनिया") == ["नमस्ते", "दुनिया"]
    assert WordTokenizer(3, max_length=2).fit_transform(iter(["a b b"])).tolist() == [[1, 2]]


@given(st.text())
@example("x² ½")
@example("  two  spaces\t\n\r\0 ")
@example("▁a ▁▁ \U000f0000▁")
@example("<unk> <pad> <0x41> \ufeff\ufffd ⁇")
@example("")
def test_subwords_are_lossless(subwords, text):
    ids = subwords.encode(text)
    assert subwords.decode(ids) == text
    assert not {subwords.pad_id_, subwords.unknown_id_} & set(ids)


GENOME = "".join(random.Random(0).choices("ACGT", k=70_000))
SPACED = ["AC GT", " A  ▁C▁ ", "▁", " ", ""]


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_subwords_learnt_without_spaces_keep_them(model_type):
    tokenizer = SubwordTokenizer(280, model_type=model_type).fit([f"{GENOME}▅"])
    assert tokenizer.decode(tokenizer.encode([GENOME, *SPACED])) == [GENOME, *SPACED]
    assert len(tokenizer.encode(GENOME)) < len(GENOME) * 0.7
    theirs = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model_)
    assert theirs.decode(theirs.encode("AC GT")) == "AC GT"


def test_sentencepiece_gets_no_word_that_its_old_versions_abort_on(monkeypatch):
    train, lengths = sentencepiece.SentencePieceTrainer.train, []

    def measuring(sentence_iterator, **options):
        sentences = list(sentence_iterator)
        lengths.extend(map(len, sentences))
        train(sentence_iterator=iter(sentences), **options)

    monkeypatch.setattr(sentencepiece.SentencePieceTrainer, "train", measuring)
    SubwordTokenizer(280, model_type="bpe").fit([GENOME])
    assert max(lengths) < 2**16 <= sum(lengths) == len(GENOME)


def test_a_saved_model_without_a_piece_for_spaces_keeps_its_ids_and_is_lossless():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([GENOME[:4000]]),
        model_writer=(model := io.BytesIO()),
        vocab_size=280,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        byte_fallback=True,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert theirs.decode(theirs.encode("AC GT")) != "AC GT"
    tokenizer = SubwordTokenizer(280)
    tokenizer._adopt(model.getvalue())
    assert tokenizer.encode("AC GT") == theirs.encode("AC GT")
    assert tokenizer.decode(tokenizer.encode(SPACED)) == SPACED


def test_subwords_learn_from_long_texts():
    tokenizer = SubwordTokenizer(320).fit([" ".join(CORPUS)])
    assert len(tokenizer.tokenize(CORPUS[0])) < len(CORPUS[0]) * 0.7


@pytest.mark.parametrize(("size", "word"), [(50_000, "large"), (100, "small")])
def test_an_impossible_vocabulary_size_names_a_possible_one(size, word, capfd):
    with pytest.raises(ValueError, match=f"vocab_size={size} is too {word}") as error:
        SubwordTokenizer(size).fit(CORPUS)
    possible = int(str(error.value).split()[-1])
    assert SubwordTokenizer(possible).fit(CORPUS).vocab_size_ == possible
    assert capfd.readouterr().err == ""


def test_an_existing_model_encodes_as_in_sentencepiece(tmp_path):
    path = tmp_path / "theirs.model"
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=file, vocab_size=60, minloglevel=2
        )
    ours = SubwordTokenizer.from_file(path)
    assert ours.encode(CORPUS) == sentencepiece.SentencePieceProcessor(str(path)).encode(CORPUS)
    assert (ours.pad_id_, ours.vocab_size_) == (60, 61)
    assert ours.decode(ours.transform(CORPUS[:9])) == CORPUS[:9]
    for content in (b"", b"not a model"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a SentencePiece model"):
            SubwordTokenizer.from_file(path)


def test_broken_unicode_is_named(subwords):
    for call in (subwords.encode, clone(subwords).fit):
        with pytest.raises(ValueError, match=r"valid Unicode.* position 1"):
            call(["a", "b\udce9"])


@TOKENIZERS
def test_tokenizers_are_saved_copied_and_cloned(unfitted, tmp_path):
    tokenizer = clone(unfitted).fit(CORPUS)
    mlfast.save(tokenizer, tmp_path / "tokenizer")
    loaded = mlfast.load(tmp_path / "tokenizer")
    for same in (loaded, copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer))):
        assert same.encode(CORPUS) == tokenizer.encode(CORPUS)
    with pytest.raises(NotFittedError):
        clone(tokenizer).encode("a")


@TOKENIZERS
def test_any_column_of_texts_and_no_other_value(unfitted):
    tokenizer = clone(unfitted).fit(CORPUS)
    for form in (tuple, iter, np.array, pd.Series, pl.Series, pa.array):
        assert tokenizer.encode(form(["bang", ""])) == [tokenizer.encode("bang"), []]
    calls = (tokenizer.fit, tokenizer.encode, clean_text, lambda texts: normalize_text(texts, {}))
    for call in calls:
        for gap in (None, np.nan, pd.NA):
            with pytest.raises(TypeError, match=f"got {gap!r} at position 2"):
                call(["a", "", gap])
    for wrong in ("corpus.txt", pd.DataFrame({"text": CORPUS}), None):
        with pytest.raises(TypeError, match="a list or a column"):
            tokenizer.fit(wrong)
    with pytest.raises(ValueError, match="less than"):
        tokenizer.decode([tokenizer.vocab_size_])


def test_dataset_pads_each_batch():
    texts = ["a", "", "b a b", ""]
    data = TextDataset(
        texts, pd.Series([5, 6, 7, 8], [3, 2, 1, 0]), tokenizer=WordTokenizer().fit(texts)
    )
    assert [part.tolist() for part in data[-2]] == [[3, 2, 3], 7]
    expected = [[[[2], [0]], [5, 6]], [[[3, 2, 3], [0, 0, 0]], [7, 8]]]
    for loader in (
        DataLoader(data, 2),
        DataLoader(Subset(data, range(4)), 2),
        DataLoader(ConcatDataset([data]), 2, collate_fn=data.collate),
    ):
        assert [[part.tolist() for part in batch] for batch in loader] == expected
    assert data.collate([data[1]])[0].dtype == torch.int64


def test_dataset_refuses_labels_that_do_not_fit():
    tokenizer = WordTokenizer().fit(["a"])
    with pytest.raises(ValueError, match="each of 2 texts"):
        TextDataset(["a", "b"], [1], tokenizer=tokenizer)
    with pytest.raises(ValueError, match="row 1"):
        TextDataset(["a", "b"], [1, np.nan], tokenizer=tokenizer)


def test_a_dataset_is_saved(tmp_path):
    data = TextDataset(["a b", "b"], [0, 1], tokenizer=WordTokenizer().fit(["a b"]))
    mlfast.save(data, tmp_path / "data")
    assert [part.tolist() for part in mlfast.load(tmp_path / "data")[1]] == [[3], 1]
