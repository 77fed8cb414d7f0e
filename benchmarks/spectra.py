"""Times the Fourier transforms beside PyTorch's, which calls cuFFT."""

import torch
from measuring import captured, milliseconds, print_card, print_ratios

import cgraph

SIZES = [256, 320, 400, 512, 960, 1024, 2048, 4096, 1022, 4093]
SIGNALS = [(1, 16_000), (64, 160_000)]
CALLS, BOUND = 20, 1e-5
HEAD = "graph g(x: f32[{}]) -> (y) {{ y = {} }}"


def cases(n, signal):
    """Each transform's name, program, input and peer."""
    window, hop = torch.hann_window(n, device="cuda"), n // 4
    framing = f"{n}, {hop}, window=hann_window({n})"

    def stft(x):
        return torch.view_as_real(torch.stft(x, n, hop, window=window, return_complex=True))

    def istft(z):
        return torch.istft(torch.view_as_complex(z), n, hop, window=window)

    frames = signal.unfold(1, n, hop).contiguous()
    yield "rfft", HEAD.format(f"N, T, {n}", "rfft(x)"), frames, lambda x: torch.view_as_real(torch.fft.rfft(x))
    yield "stft", HEAD.format("N, T", f"stft(x, {framing})"), signal, stft
    yield "istft", HEAD.format(f"N, {n // 2 + 1}, T, 2", f"istft(x, {framing})"), stft(signal).contiguous(), istft


def microseconds(function, x, can_capture=True):
    """The time of one call among many, in one CUDA graph if it can be."""

    def calls(x):
        for _ in range(CALLS):
            function(x)

    return 1e3 * milliseconds(captured(calls, x) if can_capture else lambda: calls(x), "cuda") / CALLS


def measure(name, source, x, peer):
    model, expected = cgraph.compile_source(source, device="cuda"), peer(x)
    error = ((model(x) - expected).abs().max() / expected.abs().max()).item()
    assert error < BOUND, f"{source} is off by {error:.1e}"
    return microseconds(model, x), microseconds(peer, x, name != "istft")  # which waits for a check of its window


def main():
    print_card()
    for shape in SIGNALS:
        signal, ratios = torch.randn(shape, device="cuda"), []
        print(f"\nSignals of {list(shape)}, in µs, with PyTorch's in brackets")
        print("\n| Size | rfft | stft | istft |\n|---|---|---|---|")
        for n in SIZES:
            times = {case[0]: measure(*case) for case in cases(n, signal)}
            ratios.append({f"{name} ratio": theirs / own for name, (own, theirs) in times.items()})
            print(f"| {n} | {' | '.join(f'{own:,.1f} ({theirs:,.1f})' for own, theirs in times.values())} |")
        print_ratios(ratios)


if __name__ == "__main__":
    main()
