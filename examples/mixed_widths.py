"""Runs images of different widths as one batch, and compares each row with that image run alone.

The weights and images are random. What matters is that `with_lengths` makes the padding harmless.
"""

from pathlib import Path

import numpy as np

import cgraph

WIDTHS = [203, 64, 320, 17]


def main() -> None:
    model = cgraph.compile(Path(__file__).with_name("lines.cgraph"), precision="f32", seed=0)
    images = [np.random.default_rng(width).standard_normal((1, 32, width)) for width in WIDTHS]
    batch = np.stack([np.pad(image, [(0, 0), (0, 0), (0, max(WIDTHS) - image.shape[2])]) for image in images])
    scores, frames = model(batch, WIDTHS)
    unaware = model(batch, [max(WIDTHS)] * len(WIDTHS)).scores
    print("width  frames  difference from alone: with lengths, and without")
    for row, (image, width, count) in enumerate(zip(images, WIDTHS, frames)):
        alone = model(image[None], [width]).scores[:, 0]
        marked, padded = (np.abs(each[:count, row] - alone).max() for each in (scores, unaware))
        print(f"{width:5}  {count:6}  {marked:35.1e}  {padded:11.1e}")


if __name__ == "__main__":
    main()
