"""Detects speech for many WebSocket clients at once, by gathering their audio into the pushes of one pool.

A client sends binary messages of 16-bit mono samples at 16 kHz, of any length up to 64 KiB. For each message that
completes frames of 32 ms, it gets a JSON list with the probability of speech in each.
"""

import argparse
import asyncio
import contextlib
import json
import sys

import numpy as np
from vad import CONTEXT, HOP, Unusable, add_model_options, compile_silero, needed

import cgraph

GATHERING = 0.002  # seconds for which a frame waits for others
MAX_MESSAGE, MAX_QUEUED = 1 << 16, 4
UNSUPPORTED_DATA, POLICY_VIOLATION, TRY_AGAIN_LATER = 1003, 1008, 1013


class Detector:
    """Serves the clients. Each waits for one frame at a time, so no more frames wait than the pool has streams.

    patience: the seconds for which a client may send nothing, or read nothing.
    """

    def __init__(self, model: cgraph.Model, capacity: int, patience: float) -> None:
        self.pool, self.patience = model.batched().pool("T", capacity=capacity), patience
        self.pool.warm_up(1)
        self.waiting: dict[int, tuple[np.ndarray, asyncio.Future]] = {}

    def serve(self, host: str, port: int):
        """The server, as an async context manager. It refuses web pages, which any site could aim at this machine."""
        limits = {"max_size": MAX_MESSAGE, "max_queue": MAX_QUEUED, "close_timeout": self.patience, "backlog": 1024}
        return needed("websockets", "examples").serve(self.greet, host, port, origins=[None], **limits)

    async def greet(self, client) -> None:
        """Holds a stream for as long as the client behaves."""
        try:
            id = self.pool.open()
        except cgraph.InputError:
            return await client.close(TRY_AGAIN_LATER, "the server is full")
        try:
            farewell = await self.listen(client, id)
        except TimeoutError:
            farewell = POLICY_VIOLATION, "the client has stalled"
        except needed("websockets", "examples").ConnectionClosed:
            return None
        finally:
            self.waiting.pop(id, None)
            self.pool.close([id])
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(client.close(*farewell), self.patience)
        client.transport.abort()  # one that reads nothing would never take the farewell

    async def listen(self, client, id: int) -> tuple[int, str]:
        """Answers the client's audio, until it sends something else. Gives the code and the reason to close with."""
        samples = np.zeros(CONTEXT, np.float32)
        while True:
            message = await asyncio.wait_for(client.recv(), self.patience)
            if isinstance(message, str) or len(message) % 2:
                return UNSUPPORTED_DATA, "send 16-bit samples in binary messages"
            samples, answers = np.concatenate([samples, np.frombuffer(message, "<i2") / np.float32(2**15)]), []
            while len(samples) >= CONTEXT + HOP:
                answers.append(await self.probability(id, samples[: CONTEXT + HOP]))
                samples = samples[HOP:]
            if answers:
                await asyncio.wait_for(client.send(json.dumps(answers)), self.patience)

    def probability(self, id: int, frame: np.ndarray) -> asyncio.Future:
        loop = asyncio.get_running_loop()
        if not self.waiting:
            loop.call_later(GATHERING, self.push)
        self.waiting[id] = frame, (answer := loop.create_future())
        return answer

    def push(self) -> None:
        """Runs all the frames that wait."""
        waiting, self.waiting = {id: each for id, each in self.waiting.items() if not each[1].cancelled()}, {}
        if not waiting:
            return
        frames, answers = zip(*waiting.values())
        try:
            speech, _ = self.pool.push([*waiting], np.stack(frames)[:, None])
        except cgraph.Error as error:
            for answer in answers:
                answer.set_exception(error)
        else:
            for answer, (probability,) in zip(answers, speech.tolist()):
                answer.set_result(probability)


async def run(detector: Detector, host: str, port: int) -> None:
    async with detector.serve(host, port) as server:
        print(f"listening on {host}, port {server.sockets[0].getsockname()[1]}", flush=True)
        await server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on; clients are not authenticated")
    parser.add_argument("--port", type=int, default=8765)
    parser.add_argument("--capacity", type=int, default=1024, help="the most clients at once")
    parser.add_argument("--patience", type=float, default=10, help="the seconds for which a client may stall")
    add_model_options(parser)
    arguments = parser.parse_args()
    try:
        detector = Detector(compile_silero(arguments), arguments.capacity, arguments.patience)
        asyncio.run(run(detector, arguments.host, arguments.port))
    except (Unusable, cgraph.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
