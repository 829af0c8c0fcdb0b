import pytest

from tests.backends import ROOT, run_python


def figures(name, *arguments):
    """Run an example, whose lines read `label: number`."""
    lines = run_python(ROOT / "examples" / f"{name}.py", *arguments).splitlines()
    return [float(line.rpartition(": ")[2]) for line in lines]


def test_compression_and_denoising():
    ratio, compressed, noisy, denoised = figures("compress_and_denoise")
    assert ratio > 3
    assert compressed > 25
    assert denoised > noisy + 3


def test_point_cloud_normals():
    assert figures("point_cloud_normals") == pytest.approx([0], abs=3)


def test_rigid_alignment():
    error, before, after = figures("rigid_alignment")
    assert error < 1e-5
    assert after < before / 20


def test_riemannian_mean():
    rank, length, accuracy = figures("riemannian_mean")
    assert rank == 15
    assert length < 1e-3
    assert accuracy > 0.95


def test_pca_before_an_mlp():
    assert figures("pca_before_an_mlp")[0] > 0.95


def test_penguin_species(real_data):
    missing, accuracy = figures("penguin_species", real_data / "penguins-raw.csv")
    assert missing == 46
    assert accuracy >= 0.97


def test_review_sentiment(real_data):
    assert figures("review_sentiment", real_data / "sentiment")[0] >= 0.78


def test_penguin_body_mass(real_data, tmp_path):
    r2, error = figures("penguin_body_mass", real_data / "penguins-raw.csv", tmp_path / "model")
    assert r2 > 0.8
    assert error < 0.3


def download_or_skip(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(model, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")


@pytest.mark.slow
def test_review_map(real_data, tmp_path):
    download_or_skip("sentence-transformers/all-MiniLM-L6-v2")
    embedded, mapped, placed = figures("review_map", real_data / "sentiment", tmp_path / "map.png")
    assert min(mapped, placed) > embedded - 0.05 > 0.7
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_fine_tuning_and_serving():
    download_or_skip("timm/resnet18.a1_in1k")
    trained, served = figures("fine_tune_and_serve")
    assert trained > 0.85
    assert served == pytest.approx(trained, abs=0.003)
