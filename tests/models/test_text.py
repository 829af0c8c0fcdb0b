import pytest
import torch
import torch.nn.functional as F

import mlfast
from mlfast.models import TextClassifier
from mlfast.preprocessing import TextDataset, WordTokenizer
from tests.accuracy import assert_identical


def test_logits_do_not_depend_on_padding_or_on_other_rows():
    model = TextClassifier(20, 3, pad_id=19, kernel_sizes=(2, 5)).eval()
    rows = [torch.randint(19, (1, length)) for length in (0, 1, 7)]
    batch = torch.cat([F.pad(row, (0, 30 - row.shape[1]), value=19) for row in rows])
    torch.testing.assert_close(model(batch), torch.cat([*map(model, rows)]))
    assert_identical(model(rows[0])[0], model.head.bias)


def test_one_long_text_does_not_lengthen_the_others():
    model, positions = TextClassifier(20, 3, pad_id=7, embedding_dim=4, channels=4).double(), []
    rows = [torch.randint(20, (1, length)) for length in (3, 0, 9000, 40, 32, 33, 500, 1)]
    batch = torch.cat([F.pad(row, (0, 9000 - row.shape[1]), value=7) for row in rows])
    expected = torch.cat([*map(model.eval(), rows)])
    model.embedding.register_forward_pre_hook(lambda _, ids: positions.append(ids[0].numel()))
    logits, weights = model(batch), list(model.parameters())
    torch.testing.assert_close(logits, expected)
    gradients = [torch.autograd.grad(out.square().sum(), weights) for out in (logits, expected)]
    torch.testing.assert_close(*gradients)
    assert sum(positions) < 10_000


def test_learns_word_order_from_a_dataset():
    texts, labels = ["dog bites man", "man bites dog today", ""] * 30, [0, 1, 2] * 30
    tokenizer = WordTokenizer().fit(texts)
    model = TextClassifier(tokenizer.vocab_size_, 3, pad_id=tokenizer.pad_id_, channels=8)
    trainer = mlfast.Trainer(model, lr=0.03, epochs=15, batch_size=30, progress=False)
    trainer.fit(TextDataset(texts, labels, tokenizer=tokenizer))
    unseen = ["man bites dog", "dog bites man", ""]
    assert trainer.predict(tokenizer.transform(unseen)).tolist() == [1, 0, 2]
    assert trainer.predict(TextDataset(unseen, tokenizer=tokenizer)).tolist() == [1, 0, 2]


def test_save_and_load(tmp_path):
    model, ids = TextClassifier(20, 2, pad_id=3).eval(), torch.randint(20, (4, 9))
    mlfast.save(model, tmp_path / "model")
    assert_identical(mlfast.load(tmp_path / "model")(ids), model(ids))


@pytest.mark.parametrize(
    ("ids", "message"), [([[20]], "from 0 to 19"), ([[0.5]], "integers"), ([1, 2], "batch, length")]
)
def test_bad_ids(ids, message):
    with pytest.raises(ValueError, match=message):
        TextClassifier(20, 2, pad_id=0)(torch.tensor(ids))


def test_compiles_whole_and_freezes():
    model, ids = TextClassifier(20, 2, pad_id=0).eval(), torch.randint(20, (4, 9))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close([compiled(ids), mlfast.freeze(model)(ids)], [model(ids)] * 2)
