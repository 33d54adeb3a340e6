"""The IoU of estimated masks against ETH-80's own. It needs the extra [masks]."""

import time
import zipfile

import numpy as np
import tyro
from commands import get_source_path
from PIL import Image

from u3d_pyro.data.io.mask_estimation import estimate_mask


def main(split: str = "test", every: int = 1) -> None:
    """
    Args:
        split: The photos' split.
        every: Score every n-th photo.
    """
    archive, rows, start = zipfile.ZipFile(get_source_path("eth80.zip")), [], time.process_time()
    names = sorted(name for name in archive.namelist() if f"/{split}/" in name and "/images/" in name)
    for name in names[::every]:
        expected = (
            np.array(Image.open(archive.open(name.replace("/images/", "/masks/")[:-3] + "png")).convert("L")) > 127
        )
        mask = estimate_mask(Image.open(archive.open(name)), get_source_path(name), None)
        actual = np.array(mask.alpha) > 127
        rows.append(((actual & expected).sum() / (actual | expected).sum(), bool(mask.doubt)))
    iou, is_doubtful = np.array(rows).T
    print(f"{len(iou)} photos: IoU {iou.mean():.3f} ± {iou.std() / len(iou) ** 0.5:.3f}")
    print(f"{(iou < 0.8).sum()} are under 0.8, of which {is_doubtful[iou < 0.8].sum():.0f} are doubtful")
    print(f"{is_doubtful.sum():.0f} are doubtful in all; {(time.process_time() - start) / len(iou):.1f} CPU s a photo")


if __name__ == "__main__":
    tyro.cli(main)
