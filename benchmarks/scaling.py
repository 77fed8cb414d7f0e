"""Measures how compiling and lowering grow with a program, and how soon one that is too large is refused.

Each figure is from a new process: its CPU time once cgraph is loaded, and its peak memory, Python's own included.
It needs no GPU. Arguments choose among the programs by name.
"""

import multiprocessing
import resource
import sys
import time

import cgraph

COUNTS = (1_000, 10_000)


def graph(body, results="y"):
    return f"graph g(x: f32[N, 8, T]) -> ({results}) {{\n{body}\n}}"


def doubling(count):
    blocks = (f"block b{k + 1}(x) -> (y) {{ y = x |> b{k} |> b{k} }}\n" for k in range(count))
    return "block b0(x) -> (y) { y = relu(x) }\n" + "".join(blocks) + graph(f"y = b{count}(x)")


# Each gives a program of about `n` operations, not counting weights.
SHAPES = {
    "pointwise chain": lambda n: graph("y = x\n" + "y = tanh(y + 0.5)\n" * (n // 2)),
    "convolution stack": lambda n: graph(
        f'y = x |> for i in 0..{n // 3} {{ conv1d(8, 3, padding="same") |> batch_norm |> relu }}'
    ),
    "unpadded stack": lambda n: graph(f"y = x |> for i in 0..{n // 2} {{ conv1d(8, 3) |> slice(2, 1) }}"),
    "residual branches": lambda n: (
        'block b(x) -> (y) { y = relu(x + conv1d(x, 8, 3, padding="same") * sigmoid(x)) }\n'
        + graph(f"y = x |> for i in 0..{n // 5} {{ b }}")
    ),
    "recurrent stack": lambda n: graph(f"y = x |> permute([2, 0, 1]) |> for i in 0..{n} {{ gru(8) }}"),
    "many outputs": lambda n: graph(
        "\n".join(f"y{k} = x + {k}" for k in range(n)), ", ".join(f"y{k}" for k in range(n))
    ),
    "wide cat": lambda n: graph(f"y = cat([x + i for i in 0..{n}], 1)"),
    "long cell": lambda n: (
        f"cell c(x) -> (h) {{ state h: [8] h = x + h |> for i in 0..{n // 3} {{ pair |> glu }} }}\n"
        "block pair(x) -> (y) { y = cat([x, x], -1) }\n" + graph("y = x |> permute([2, 0, 1]) |> c")
    ),
}

REFUSALS = {
    "a billion turns": graph("y = x |> for i in 0..1000000000 { relu }"),
    "a billion turns, nested": graph("y = x |> for i in 0..1000 { for j in 0..1000 { for k in 0..1000 { relu } } }"),
    "a billion turns, computed": graph(
        "n = 1000 y = x |> for i in 0..n { for j in i..n + i { for k in j..n + j { conv1d(8, 1) } } }"
    ),
    "60 doubling blocks": doubling(60),
    "9 ** 9 ** 9": graph("y = x * 9 ** 9 ** 9"),
    "60 doubling lists": graph("a = [1]\n" + "a = [a, a]\n" * 60 + "y = x + a"),
    "60 squared sizes": graph("a = T + N\n" + "a = a * a + 1\n" * 60 + "y = pad(x, [a, 0])"),
    "a 40 TB layer": graph("y = conv1d(x, 1250000000000, 1)"),
    "40 TB in 1,000 layers": graph("y = x |> for i in 0..1000 { conv1d(100000, 1) }"),
}


def measure(source):
    """The outcome, the seconds to compile and to lower, and the peak in MB."""
    compile_source = cgraph.compile_source
    compile_source(graph("y = x"), device="cpu")
    start = time.process_time()
    try:
        model = compile_source(source, device="cpu")
        outcome, compiled = "", time.process_time()
        model.dump("kernels"), model.dump("cuda")
    except cgraph.CompileError as error:
        outcome, compiled = error.diagnostics[0].message, time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return outcome, compiled - start, time.process_time() - compiled, peak


def main(chosen):
    rows = [(name, f"{name}, {n:,}", shape(n)) for name, shape in SHAPES.items() for n in COUNTS]
    rows += [(name, name, source) for name, source in REFUSALS.items()]
    print(f"{'':<28}{'compile':>9}{'lower':>9}{'peak':>9}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, title, source in rows:
            if name in chosen or not chosen:
                outcome, compiling, lowering, peak = pool.apply(measure, (source,))
                print(f"{title:<28}{compiling:>7.2f} s{lowering:>7.2f} s{peak:>6.0f} MB  {outcome}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
