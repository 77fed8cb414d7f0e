"""Trains `reader.cgraph` on random text of mixed lengths, saves it, and has `read_lines.py` read unseen lines."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from read_lines import ALPHABET, BLANK, rendered
from tqdm import tqdm

import cgraph

PROGRAM = Path(__file__).with_name("reader.cgraph")
# The steps, the lines of a batch, and the most letters of a line.
SETTINGS = {"cpu": (400, 16, 6), "cuda": (1000, 64, 16)}


def losses(module: torch.nn.Module, steps: int, lines: int, most_letters: int) -> Iterator[float]:
    """Trains the module, and gives the loss of each step."""
    random, device = np.random.default_rng(0), next(module.parameters()).device
    optimiser = torch.optim.Adam(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for _ in range(steps):
        labels = [random.integers(len(ALPHABET), size=count) for count in random.integers(1, most_letters + 1, lines)]
        images, widths = rendered(["".join(ALPHABET[k] for k in each) for each in labels], random)
        scores, frames = module(torch.from_numpy(images).to(device), torch.from_numpy(widths))
        targets = torch.from_numpy(np.concatenate(labels)).to(device)
        loss = F.ctc_loss(scores, targets, frames.tolist(), [*map(len, labels)], BLANK)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimiser.step()
        schedule.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SETTINGS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default="reader.safetensors", help="where to save the model")
    arguments = parser.parse_args()
    if arguments.output.exists() or not arguments.output.parent.is_dir():
        parser.error(f"`{arguments.output}` must be a new file in a folder that exists; give another with --output")
    module, setting = cgraph.compile(PROGRAM, seed=0, device=arguments.device).to_torch(), SETTINGS[arguments.device]
    with tqdm(losses(module, *setting), "training", setting[0]) as progress:
        for loss in progress:
            progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
    cgraph.compile(PROGRAM, weights=module.state_dict(), device="cpu").save(arguments.output)
    print(f"saved {arguments.output}", flush=True)
    sys.exit(subprocess.call([sys.executable, PROGRAM.with_name("read_lines.py"), arguments.output.absolute()]))


if __name__ == "__main__":
    main()
