"""Renders lines of text, and reads them with a model that `train_reader.py` has saved. It needs no PyTorch."""

import argparse
import itertools
import string

import numpy as np

import cgraph

ALPHABET = string.ascii_uppercase + " "
BLANK = len(ALPHABET)
HEIGHT = 16
SENTENCES = ["THE QUICK BROWN FOX", "JUMPS OVER", "THE LAZY DOG", "PACK MY BOX WITH FIVE DOZEN LIQUOR JUGS"]
# Each octal digit is one row of three pixels, from the top.
_FONT = """25755 65656 34443 65556 74647 74644 34553 55755 72227 11152 55655 44447 57755 65555 25552 65644 25573 65655
34216 72222 55557 55552 55775 55255 55222 71247 00000"""
_GLYPHS = {
    letter: np.array([[int(row) >> shift & 1 for shift in (2, 1, 0)] for row in rows]).repeat(2, 0).repeat(2, 1)
    for letter, rows in zip(ALPHABET, _FONT.split())
}


def rendered(texts: list[str], random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A padded batch of noisy images, with uneven spacing and a wandering baseline, and the width of each."""

    def letter(character: str) -> np.ndarray:
        top = random.integers(2, 5)
        return np.pad(_GLYPHS[character], [(top, HEIGHT - 10 - top), (1, random.integers(1, 3))])

    lines = [np.hstack([*map(letter, text)]) * random.uniform(0.7, 1.3) for text in texts]
    widths = np.array([line.shape[1] for line in lines], np.int32)
    images = np.stack([np.pad(line, [(0, 0), (0, widths.max() - line.shape[1])]) for line in lines])
    return (images + random.normal(0, 0.15, images.shape))[:, None].astype(np.float32), widths


def decoded(scores: np.ndarray, frames: np.ndarray) -> list[str]:
    """The likeliest letter of each frame, without repeats and blanks."""
    rows = (best[:count] for best, count in zip(scores.argmax(-1).T, frames))
    return ["".join(ALPHABET[k] for k, _ in itertools.groupby(row) if k != BLANK) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the saved model")
    parser.add_argument("texts", nargs="*", default=SENTENCES, help="of letters and spaces")
    arguments = parser.parse_args()
    texts = [text.upper() for text in arguments.texts]
    if not all(text and {*text} <= {*ALPHABET} for text in texts):
        parser.error("a text must have one or more letters and spaces, and nothing else")
    try:
        model = cgraph.load(arguments.model)
    except cgraph.Error as error:
        parser.exit(1, f"{error}\n")
    for text, read in zip(texts, decoded(*model(*rendered(texts, np.random.default_rng(1))))):
        print(f"{'right' if read == text else 'wrong'}: {read}")


if __name__ == "__main__":
    main()
