import json
import os
import resource
import signal
import stat
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import load_file, save_file
from torch import nn

import mlfast
from mlfast.models import CNN, MLP, RBM, TextClassifier, transfer
from mlfast.storage import files
from tests.accuracy import assert_identical


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    path = tmp_path_factory.mktemp("storage") / "file"
    return lambda value: mlfast.save(value, path) or mlfast.load(path)


def write_tree(path, tree, version="1"):
    content = torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)
    tensors = {"tree": content, "0": torch.zeros(8, dtype=torch.uint8)}
    save_file(tensors, path, {"mlfast_format": version})


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
trees = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(leaves, inner),
    max_leaves=10,
)


@given(trees)
def test_python_values(round_trip, value):
    assert repr(round_trip(value)) == repr(value)


@given(arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), (2, 3)))
def test_arrays(round_trip, array):
    for variant in (array, array.T, array[::-1, ::2], array[:0], array[0, 0], array.astype(object)):
        if variant.dtype == object and array.dtype.kind in "mMc":
            continue
        loaded = round_trip(variant)
        assert (type(loaded), loaded.shape) == (type(variant), variant.shape)
        assert (loaded.dtype, repr(loaded.tolist())) == (variant.dtype, repr(variant.tolist()))


def test_other_values(round_trip):
    values = [{1, "a"}, Counter("aab"), torch.bfloat16, np.dtype("<f4"), "\ud800 नमस्ते"]
    assert round_trip(values) == values
    random = np.random.RandomState(3)
    assert round_trip(random).rand() == random.rand()


def test_tensors_keep_their_layout_and_may_share_memory(round_trip):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = [
        image,
        image,
        image[0].bfloat16(),
        image[1, :, ::2],
        image > 0,
        image[:0],
        image.sum(),
    ]
    loaded = round_trip(tensors)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert loaded[0].stride() == image.stride()


def test_a_model_keeps_its_dtype_mode_and_frozen_parameters(path):
    rbm = RBM(6, 4, units="potts", n_states=3).double().eval()
    rbm.hidden_bias.requires_grad_(False)
    mlfast.save(rbm, path)
    state = torch.get_rng_state()
    loaded = mlfast.load(path)
    path.write_bytes(b"")
    assert torch.equal(torch.get_rng_state(), state)
    assert (loaded.units, loaded.n_states, loaded.training) == ("potts", 3, False)
    assert [p.requires_grad for p in loaded.parameters()] == [True, True, False]
    torch.testing.assert_close(loaded.state_dict(), rbm.state_dict(), rtol=0, atol=0)


def test_any_module_saves_as_its_state_dict(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with pytest.raises(TypeError, match="Save its state_dict"):
        mlfast.save(model, path)
    mlfast.save(model.state_dict(), path)
    loaded = mlfast.load(path)
    torch.testing.assert_close(loaded, model.state_dict())
    assert loaded._metadata == model.state_dict()._metadata


def test_what_would_not_load_whole_is_refused_and_the_old_file_stays(path):
    mlfast.save("old", path)
    changed = RBM(3, 2)
    changed.extra = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="as it was constructed"):
        mlfast.save(changed, path)
    with pytest.raises(TypeError, match=r"dict\.a\.b: it holds a builtins\.function"):
        mlfast.save({"a": {"b": lambda: 0}}, path)
    assert mlfast.load(path) == "old"


def test_attributes_that_were_set_after_construction_are_kept(round_trip):
    model, ids = TextClassifier(20, 2, pad_id=0).eval(), torch.tensor([[3, 4, 5, 5]])
    model.pad_id, model.dropout.p, model.classes = 5, 0.1, ["no", "yes"]
    model.embedding.max_norm, model.convolutions[1].padding_mode = 0.1, "circular"
    for saved in (model, transfer(model, 3).eval()):
        nn.init.normal_(saved.head.weight)
        assert_identical(round_trip(saved)(ids), saved(ids))
    assert (round_trip(model).dropout.p, round_trip(model).classes) == (0.1, ["no", "yes"])


def test_a_fused_or_compiled_model_is_still_ours(round_trip):
    model, x = mlfast.fuse(CNN((1, 4, 4), (2,), 3, 2)), torch.randn(2, 1, 4, 4)
    expected = model(x)
    model.compile(backend="eager")
    assert_identical(round_trip(model)(x), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: delattr(model, "in_features"),
        lambda model: setattr(model, "forward", torch.relu),
        lambda model: setattr(model, "in_features", lambda: 3),
        lambda model: model.layers.add_module("1", type("ReLU", (nn.Tanh,), {})()),
        lambda model: model.register_buffer("scale", torch.ones(1), persistent=False),
        lambda model: setattr(model.layers[2], "weight", model.layers[0].weight),
    ],
)
def test_changes_that_only_code_can_repeat_are_refused(change, path):
    change(model := MLP(3, 3, 3))
    with pytest.raises(TypeError, match="cannot save MLP"):
        mlfast.save(model, path)


def test_plain_safetensors_reads_the_weights(path):
    model = CNN((3, 4, 4), (2,), 3, 2)  # whose weights lie with the channels last
    other = nn.ModuleDict({"tree": nn.BatchNorm1d(2), "tied": model.head, "again": model.head})
    for saved, weights in ((model, model.state_dict()), (other.state_dict(),) * 2):
        mlfast.save(saved, path)
        torch.testing.assert_close(load_file(path), dict(weights), rtol=0, atol=0)


@pytest.mark.parametrize("longest_metadata", [0, 1000])
def test_any_keys_and_any_length_of_tree(round_trip, monkeypatch, longest_metadata):
    monkeypatch.setattr(files, "_LONGEST_METADATA", longest_metadata)
    keys = ["a.b", "a.b#2", "__metadata__", "mlfast_tree", "", "\ud800", 1, "1"]
    value = {key: torch.rand(2) for key in keys} | {"a": {"b": [torch.rand(3), torch.rand(4)]}}
    torch.testing.assert_close(round_trip(value), value, rtol=0, atol=0)


def test_every_flipped_bit_is_found(path):
    mlfast.save({"a": torch.rand(2), "b": 7}, path)
    content = path.read_bytes()
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        with path.open("r+b") as file:
            file.write(damaged)
        with pytest.raises(ValueError, match=path.name):
            mlfast.load(path)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.ones(2, dtype=torch.complex128), "no torch.complex128"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.ones(2, device="meta"), "meta device"),
        (np.zeros(2, "f4,i4"), "no dtype"),
        (np.dtype("f4,i4"), "no dtype"),
    ],
)
def test_what_cannot_be_stored_is_named(value, cause, path):
    with pytest.raises(TypeError, match=rf"cannot save dict\.odd: .*{cause}"):
        mlfast.save({"odd": value}, path)


def test_pipes_and_folders_are_left_alone(path):
    os.mkfifo(path)
    for use in (mlfast.load, lambda target: mlfast.save(1, target)):
        with pytest.raises(OSError, match="name a regular file"):
            use(path)
        with pytest.raises(IsADirectoryError):
            use(path.parent)
    assert path.is_fifo()


def test_a_full_disk_leaves_the_old_file(path):
    mlfast.save("old", path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            mlfast.save(torch.zeros(1 << 20), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert mlfast.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_permissions_and_links_are_as_with_open(path):
    previous = os.umask(0o027)
    try:
        mlfast.save(1, path)
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    mlfast.save(2, link)
    assert (mlfast.load(path), stat.S_IMODE(path.stat().st_mode)) == (2, 0o600)


def test_files_that_cannot_be_read(path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        mlfast.save(1, path / "inside")
    with pytest.raises(FileNotFoundError, match=path.name):
        mlfast.load(path)
    mlfast.save(RBM(6, 4), path)
    content = path.read_bytes()
    for length in (0, 5, 50, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            mlfast.load(path)
    torch.save(RBM(6, 4), path)
    with pytest.raises(ValueError, match="did not write it"):
        mlfast.load(path)
    save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="is a safetensors file, but"):
        mlfast.load(path)
    write_tree(path, 1, version="99")
    with pytest.raises(ValueError, match=r"format version 99.*upgrade mlfast"):
        mlfast.load(path)


@pytest.mark.parametrize(
    "tree",
    [
        ["object", "pathlib.Path", None],
        ["object", "mlfast.nn.fuse", None],
        ["object", "mlfast.models.rbm", None],
        ["torch_dtype", "load"],
        ["array", "O", [1], "C", "0"],
        ["_init__", 1, 2],
        ["tensor", "missing", []],
        [],
    ],
)
def test_a_file_can_name_only_data_and_our_classes(path, tree):
    write_tree(path, tree)
    with pytest.raises(ValueError, match="is damaged"):
        mlfast.load(path)
