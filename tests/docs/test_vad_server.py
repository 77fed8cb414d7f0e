"""The example server, with real clients on loopback."""

import asyncio
import json

import numpy as np
import pytest
import vad
import vad_server
from support import EXAMPLES, pretrained

import cgraph

websockets = pytest.importorskip("websockets")
PATIENCE, FRAMES = 4, 12


@pytest.fixture(scope="module")
def model():
    return cgraph.compile(EXAMPLES / "vad.cgraph", weights=pretrained(vad.WEIGHTS), precision="f32", device="cpu")


def with_server(detector, clients):
    async def run():
        async with detector.serve("127.0.0.1", 0) as server:
            result = await clients(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            await asyncio.wait_for(emptied(), 5 * PATIENCE)
            return result

    async def emptied():
        while len(detector.pool.ids):
            await asyncio.sleep(0.01)

    return asyncio.run(run())


def connect(address, **options):
    return websockets.connect(address, proxy=None, open_timeout=60, **options)


async def close_code(client):
    await client.wait_closed()
    return client.close_code


def test_200_clients_of_which_some_misbehave(model):
    speech, rng = (vad.read_wav(EXAMPLES / "speech_16k.wav") * 2**15).astype("<i2"), np.random.default_rng(0)
    recordings = [speech[start:][: FRAMES * vad.HOP] for start in rng.integers(len(speech) // 2, size=200)]
    detector, pushed = vad_server.Detector(model, 200, PATIENCE), []
    push = detector.pool.push
    detector.pool.push = lambda ids, frames: pushed.append(len(ids)) or push(ids, frames)

    async def client(address, number, samples):
        async with connect(address) as connection:
            await connection.send(samples[:700].tobytes())
            match number % 10:
                case 0:
                    return await close_code(connection)
                case 1:
                    await connection.send([b"odd", "text", bytes(vad_server.MAX_MESSAGE + 2)][number % 3])
                    return await close_code(connection)
                case 2:
                    return connection.transport.abort()
            for part in np.split(samples[700:], np.sort(rng.integers(len(samples) - 700, size=4))):
                await connection.send(part.tobytes())
            answers = []
            while len(answers) < FRAMES:
                answers += json.loads(await connection.recv())
            return answers

    async def clients(address):
        return await asyncio.gather(*(client(address, *each) for each in enumerate(recordings)))

    results = with_server(detector, clients)
    assert set(results[0::10]) == {1008} and set(results[1::10]) == {1003, 1009}
    for number, (samples, answers) in enumerate(zip(recordings, results)):
        if number % 10 > 2:
            np.testing.assert_allclose(answers, model(vad.to_frames(samples / 2**15)), atol=1e-4)
    assert 20 < max(pushed) <= 200 and not detector.waiting


def test_a_full_server_and_a_web_page_are_turned_away(model):
    async def clients(address):
        with pytest.raises(websockets.InvalidStatus, match="403"):
            await connect(address, origin="https://example.com")
        async with connect(address) as first, connect(address) as second:
            await first.send(bytes(2 * vad.HOP))
            return len(json.loads(await first.recv())), await close_code(second)

    assert with_server(vad_server.Detector(model, 1, PATIENCE), clients) == (1, 1013)
