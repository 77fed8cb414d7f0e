"""Finds the speech in every WAV file of a folder, over a Dask cluster. It prints a line of JSON for each file."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import vad

import cgraph

# Nothing that a local cluster opens can be reached from another machine.
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}


def speech_in(path: Path, model: cgraph.Model) -> dict:
    """Runs on a worker, where the model takes that worker's GPU at its first call."""
    spans = vad.speech_spans(model(vad.to_frames(vad.read_wav(path))))
    return {"speech": [[round(float(time), 3) for time in span] for span in spans], "device": model.device}


def mapped(client, model: cgraph.Model, paths: list[Path]) -> Iterator[dict]:
    """A result for each path, in the order in which they finish. What a lost worker held is computed again."""
    client.upload_file(vad.__file__)
    # A task, and not `scatter`: scattered data dies with its worker, and takes every result that needs it along.
    shared = client.submit(lambda model: model, model, pure=False)
    futures = dict(zip(client.map(speech_in, paths, model=shared, pure=False), paths))
    for future in vad.needed("distributed", "dask").as_completed(futures):
        try:
            yield {"file": str(futures[future]), **future.result()}
        except Exception as error:  # one bad file should not cost the others
            yield {"file": str(futures[future]), "error": str(error)}


@contextlib.contextmanager
def connected(options: argparse.Namespace) -> Iterator:
    distributed = vad.needed("distributed", "dask")
    with contextlib.ExitStack() as stack:
        if options.scheduler:
            cluster = options.scheduler
        elif options.gpus:
            cluster = stack.enter_context(vad.needed("dask_cuda", "dask-cuda").LocalCUDACluster(**LOOPBACK))
        else:
            cluster = stack.enter_context(distributed.LocalCluster(n_workers=options.workers, **LOOPBACK))
        try:
            client = stack.enter_context(distributed.Client(cluster))
        except (OSError, ValueError) as error:
            raise vad.Unusable(f"cannot reach the scheduler: {error}") from None
        yield client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of WAV files at 16 kHz, at the same path for every worker")
    vad.add_model_options(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, help="start this many workers here; by default Dask chooses")
    where.add_argument("--gpus", action="store_true", help="start a worker for each GPU here, with dask-cuda")
    where.add_argument("--scheduler", help="the address of a running cluster, whose workers have cgraph")
    options, failures = parser.parse_args(), 0
    try:
        paths = sorted(path.absolute() for path in options.folder.rglob("*") if path.suffix.lower() == ".wav")
        if not paths:
            raise vad.Unusable(f"there is no WAV file in {options.folder}")
        with connected(options) as client:
            for result in mapped(client, vad.compile_silero(options), paths):
                print(json.dumps(result), flush=True)
                failures += "error" in result
    except (vad.Unusable, cgraph.Error) as error:
        sys.exit(f"error: {error}")
    if failures:
        sys.exit(f"error: {failures} of {len(paths)} files failed")


if __name__ == "__main__":
    main()
