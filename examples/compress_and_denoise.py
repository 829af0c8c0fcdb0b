"""Compress a photograph, and remove noise from it, by PCA of its 8 x 8 patches."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_image
from torch import Tensor

import mlfast

PATCH = 8


def keep_components(image: Tensor, count: int, stride: int) -> Tensor:
    """Rebuild `image` from `count` components of each patch, averaging where patches overlap."""
    patches = F.unfold(image, PATCH, stride=stride).T
    pca = mlfast.PCA(count).fit(patches)
    rebuilt = pca.inverse_transform(pca.transform(patches)).T
    total, overlap = (
        F.fold(x, image.shape[1:], PATCH, stride=stride)
        for x in (rebuilt, torch.ones_like(rebuilt))
    )
    return total / overlap


def psnr(image: Tensor, truth: Tensor) -> float:
    return float(-10 * F.mse_loss(image, truth).log10())


torch.manual_seed(0)
photo = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[:, :424] / 255
print(f"values saved by a factor of: {3 * PATCH**2 / 16:.0f}")
print(f"compressed PSNR in dB: {psnr(keep_components(photo, 16, stride=PATCH), photo):.1f}")

noisy = photo + 0.1 * torch.randn_like(photo)
print(f"noisy PSNR in dB: {psnr(noisy, photo):.1f}")
print(f"denoised PSNR in dB: {psnr(keep_components(noisy, 16, stride=2), photo):.1f}")
