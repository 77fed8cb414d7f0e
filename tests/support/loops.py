"""Python loops over time, as people write them. Each takes `x` as `[T, N, 4]`, and a `Parts` as `m`."""

import itertools
import math
import queue
import random
from collections import deque, namedtuple
from dataclasses import dataclass

import torch
from torch import nn
from torch._higher_order_ops.scan import scan

State = namedtuple("State", "h c")


class Parts(nn.Module):
    """A module that calls `loop` on itself and its inputs."""

    def __init__(self, loop):
        super().__init__()
        self.loop = loop
        self.mix, self.upper, self.head = nn.Linear(9, 5), nn.Linear(10, 5), nn.Linear(5, 3)
        self.lstm, self.gru, self.rnn = nn.LSTMCell(4, 5), nn.GRUCell(4, 5), nn.RNNCell(4, 5)
        self.deep, self.table = nn.LSTM(4, 5, 2), nn.Embedding(3, 4)
        self.each = nn.ModuleList(nn.Linear(5, 5) for _ in range(6))
        self.h0 = nn.Parameter(torch.zeros(5))

    def step(self, frame, h):
        return torch.tanh(self.mix(torch.cat([frame, h], 1)))

    def forward(self, x):
        return self.loop(self, x)


def zeros(x):
    return x.new_zeros(x.size(1), 5)


ALIKE, UNLIKE = {}, {}


def alike(cells=1, is_alone=False):
    """Registers a loop that becomes so many calls of cells. One that `is_alone` is a single resident kernel."""
    return lambda loop: ALIKE.setdefault(loop.__name__, (loop, cells, is_alone))[0]


def unlike(reason):
    """Registers a loop whose steps differ, with a part of the reason that its refusal gives."""
    return lambda loop: UNLIKE.setdefault(loop.__name__, (loop, reason))[0]


@alike(is_alone=True)
def lstm_cell_from_none(m, x):
    state, outputs = None, []
    for frame in x:
        state = m.lstm(frame, state)
        outputs.append(state[0])
    return torch.stack(outputs)


@alike(is_alone=True)
def zeros_at_the_first_step(m, x):
    h, outputs = None, []
    for t, frame in enumerate(x.unbind(0)):
        if t == 0:
            h = zeros(x)
        h = m.gru(frame, h)
        outputs += [h]
    return torch.stack(outputs, dim=1)


@alike(is_alone=True)
def only_the_last_state(m, x):
    h = m.h0.expand(x.size(1), 5)
    for t in reversed(range(len(x))):
        h = m.rnn(x[t], h)
    return h


@alike(cells=2)
def both_ways(m, x):
    h, g, forwards, backwards = zeros(x), zeros(x), [], []
    for t in range(x.size(0)):
        h = m.step(x[t], h)
        forwards.append(h)
    for t in range(x.size(0) - 1, -1, -1):
        g = m.gru(x[t], g)
        backwards.insert(0, g)
    return torch.cat([torch.stack(forwards), torch.stack(backwards)], -1)


@alike()
def both_ways_at_once(m, x):
    h, g, forwards, backwards = zeros(x), zeros(x), [], []
    for t in range(x.size(0)):
        h, g = m.step(x[t], h), m.gru(x[-1 - t], g)
        forwards.append(h)
        backwards.append(g)
    return torch.stack(forwards) + torch.stack(backwards[::-1])


@alike(is_alone=True)
def batch_first_slices(m, x):
    x, h, outputs = x.transpose(0, 1), zeros(x), []
    for t in range(x.shape[1]):
        h = m.step(x[:, t : t + 1].squeeze(1), h)
        outputs.append(h.unsqueeze(1))
    return torch.cat(outputs, 1)


@alike(is_alone=True)
def split_and_reversed(m, x):
    h, outputs = zeros(x), []
    for frame in reversed(x.split(1)):
        h = m.step(frame[0], h)
        outputs.append(h[None])
    return torch.cat(list(reversed(outputs)))


@alike()
def chunks_with_masks(m, x):
    h, outputs = zeros(x), ()
    for frame, mask in zip(x.chunk(x.size(0), dim=0), x[:, :, :1] > 0):
        h = torch.where(mask, m.step(frame.squeeze(0), h), h)
        outputs += (h,)
    return torch.stack(outputs), outputs[-1], h / len(outputs)


@alike(is_alone=True)
def assigned(m, x):
    h, out = zeros(x), x.new_empty(x.size(1), x.size(0), 5)
    for t in range(x.size(0)):
        h = m.step(x[t], h)
        out[:, t, :] = h
    return out


@alike()
def assigned_backwards_and_read(m, x):
    out = x.new_ones(x.size(0) + 1, x.size(1), 5)
    for t in reversed(range(x.size(0))):
        out[t] += m.step(x[t], out[t + 1])
    return out


@alike()
def assigned_and_read_far_back(m, x):
    out = x.new_ones(x.size(0), x.size(1), 5)
    for t in range(x.size(0)):
        out[t] = m.step(x[t], out.mean(0) + out[t // 2])
    return out


@alike()
def state_in_place(m, x):
    h, outputs = x.new_zeros(2, x.size(1), 5), []
    for frame in x:
        h[0] = m.step(frame, h[0].clone())
        h[1].mul_(0.5).add_(h[0])
        outputs.append(h[1].clone())
    return torch.stack(outputs), h


@alike()
def reads_the_last_output(m, x):
    outputs = [zeros(x)]
    for frame in x:
        outputs.append(m.step(frame, outputs[-1]))
    return torch.stack(outputs[1:]), torch.stack(outputs)


@alike()
def reads_outputs_by_step(m, x):
    outputs = [zeros(x)]
    for t in range(len(x)):
        outputs.append(m.step(x[t], outputs[t]))
    return torch.stack(outputs)


@alike(is_alone=True)
def layers_within_a_step(m, x):
    states, outputs = [State(zeros(x), zeros(x)), {"h": zeros(x)}], []
    for t in range(x.size(0)):
        for layer, state in enumerate(states):
            if layer == 0:
                states[0] = State(*m.lstm(x[t], state))
            else:
                state["h"] = m.upper(torch.cat([states[0].h, state["h"]], 1)).tanh()
        outputs.append(states[1]["h"])
    return torch.stack(outputs)


@alike()
def a_list_of_layers(m, x):
    states = [None] * 2
    for frame in x:
        for k, layer in enumerate([m.deep, m.gru]):
            if isinstance(layer, nn.LSTM):
                y, states[k] = layer(frame[None], states[k])
            else:
                states[k] = layer(y[0, :, :4], states[k])
    return states[1]


@alike()
def the_same_layers_at_each_step(m, x):
    h = zeros(x)
    for frame in x:
        h = m.step(frame, h)
        for k in range(len(m.each)):
            layer = m.each[k]
            h = layer(h).tanh()
    return layer(h)


@alike(cells=2)
def a_loop_for_each_layer(m, x):
    frames = x.unbind()
    for step in (m.step, lambda frame, h: m.upper(torch.cat([frame, h], 1)).tanh()):
        h, outputs = zeros(x), []
        for t in range(len(frames)):
            h = step(frames[t], h)
            outputs.append(h)
        frames = outputs
    return torch.stack(frames)


@alike(is_alone=True)
def a_whole_layer_at_each_step(m, x):
    state, outputs = None, []
    for t in range(x.size(0)):
        y, state = m.deep(x[t : t + 1], state)
        outputs.append(y)
    return torch.cat(outputs)


@alike()
def the_number_as_a_value(m, x):
    h, lengths, count = zeros(x), (x[:, :, 0] > 0).sum(0), 0
    for t in range(x.size(0)):
        count += 2
        h = torch.where((t < lengths)[:, None], h + (m.step(x[t], h) - h) * (1 / (t + 1)), h + 0.01 * count)
    return h * t + count


@alike(cells=0)
def hands_nothing_on(m, x):
    outputs = []
    for t in range(len(x)):
        outputs.append(m.gru(x[t] * (1 / (t + 1))))
    return torch.stack(outputs)


@alike()
def counters_in_tensors(m, x):
    h, count, total = zeros(x), torch.tensor(0), torch.tensor(1.0)
    for frame in x:
        count = count + 1
        total += 0.5
        h = m.step(frame, h) * min(count.item(), 8) / total.item()
    return h * count.item() + total.item()


@alike()
def a_special_first_step(m, x):
    h, outputs = None, []
    for frame in x:
        h = m.gru(frame) if h is None else m.step(frame, h)
        outputs.append(h)
    return torch.stack(outputs)


@alike()
def from_the_second_frame(m, x):
    mean, outputs = x[0], [x[0]]
    for t in range(1, len(x)):
        mean = 0.9 * mean + 0.1 * (x[t] - x[t - 1])
        outputs.append(mean)
    return torch.stack(outputs)


@alike()
def a_flag_and_a_sum_in_place(m, x):
    is_first, total = True, None
    for frame in x:
        if is_first:
            total, is_first = frame.clone(), False
        else:
            total += frame * m.step(total, zeros(x))[:, 1:]
    return total


@dataclass
class Memory:
    last: torch.Tensor
    before: torch.Tensor


@alike(is_alone=True)
def state_in_an_object(m, x):
    start = zeros(x)
    m.memory, outputs = Memory(start, start), []

    def step(frame):
        m.memory = Memory(m.step(frame, m.memory.before), m.memory.last)
        outputs.append(m.memory.last)

    for frame in x:
        step(frame)
    return torch.stack(outputs)


@alike()
def a_new_list_of_states(m, x):
    states = [zeros(x), zeros(x)]
    for frame in x:
        earlier, states = states, []
        for k in range(2):
            states.append(m.step(frame, earlier[k] + earlier[1 - k] * k))
    return states[1]


@alike()
def a_decoder(m, x):
    token, h, tokens, scores = torch.ones(x.size(1), dtype=torch.long), m.gru(x[0]), [], []
    for _ in range(7):
        h = m.gru(m.table(token), h)
        scores.append(m.head(h).log_softmax(1))
        token = scores[-1].argmax(1)
        tokens.append(token)
    return torch.stack(tokens), torch.stack(scores)


@alike()
def nested(m, x):
    h, outputs = zeros(x), []
    for frame in x:
        for column in frame.unbind(1):
            h = m.step(column[:, None] * frame, h)
        outputs.append(h)
    return torch.stack(outputs)


@alike(is_alone=True)
def a_row_for_each_band(m, x):
    h, outputs = x.new_zeros(x.size(1), 2, 5), []
    for frame in x.unflatten(2, (2, 2)):
        h = m.mix(torch.cat([frame, -frame, h], 2)).tanh() * m.h0
        outputs.append(h[:, None])
    return torch.cat(outputs, 1)


@alike()
def attends(m, x):
    keys, h, outputs = m.gru(x.flatten(0, 1)).unflatten(0, x.shape[:2]), zeros(x), []
    for frame in x:
        h = m.step(frame, ((keys * h).sum(2, keepdim=True).softmax(0) * keys).sum(0))
        outputs.append(h)
    return torch.stack(outputs)


@alike()
def mixes_the_rows(m, x):
    h, total = zeros(x), torch.tensor(0.0)
    for frame in x:
        h = m.step(frame, h - h.mean(0))
        total += h.square().mean()
    return h, total


@alike()
def lists_of_axes(m, x):
    frames = x[..., None].permute(list(range(4))).sum(3)
    return m.head(only_the_last_state(m, frames[:, :, range(4)]))


@alike()
def complex_state(m, x):
    pole, h, outputs = torch.polar(m.h0[:4].sigmoid(), m.h0[1:]), torch.zeros_like(x[0], dtype=torch.cfloat), []
    for frame in x:
        h = pole * h + frame
        outputs.append(h)
    return torch.stack(outputs).real


@alike()
def scanned(m, x):
    def step(carry, frames):
        h = m.step(frames["x"], carry[0]) * frames["gain"]
        return (h, carry[1] + h), [m.head(h), h.clone()]

    frames = {"x": x, "gain": x[:, :, :1].sigmoid()}
    return scan(step, (zeros(x), zeros(x)), frames, reverse=True)


def _loop(m, x, change):
    h = zeros(x)
    for t in range(x.size(0)):
        h = change(t, m.step(x[t], h))
    return h


_NUMBER = "depends on its number"


@unlike(_NUMBER)
def every_third(m, x):
    return _loop(m, x, lambda t, h: h / 2 if t % 3 == 0 else h)


@unlike(_NUMBER)
def late(m, x):
    return _loop(m, x, lambda t, h: h / 2 if t > 100 else h)


@unlike(_NUMBER)
def the_last(m, x):
    return _loop(m, x, lambda t, h: h / 2 if t == len(x) - 1 else h)


@unlike(_NUMBER)
def a_layer_for_each_step(m, x):
    return _loop(m, x, lambda t, h: m.each[t % 6](h))


@unlike(_NUMBER)
def a_function_of_the_number(m, x):
    return _loop(m, x, lambda t, h: h * math.cos(t))


@unlike(_NUMBER)
def looked_up_by_name(m, x):
    return _loop(m, x, lambda t, h: h * {"step 100": 2}.get(f"step {t}", 1))


@unlike(_NUMBER)
def hides_its_test(m, x):
    def change(t, h):
        try:
            return h * {100: 2}[t]
        except:  # noqa: E722
            return h

    return _loop(m, x, change)


@unlike(_NUMBER)
def stops(m, x):
    h = zeros(x)
    for t, frame in enumerate(x):
        if t == 100:
            break
        h = m.step(frame, h)
    return h


@unlike(_NUMBER)
def counts_on_the_module(m, x):
    m.count = 0

    def change(t, h):
        m.count += 1
        return h / 2 if m.count > 100 else h

    return _loop(m, x, change)


@unlike("`gain` changes")
def decays(m, x):
    h, gain = zeros(x), 1.0
    for frame in x:
        h, gain = m.step(frame, h) * max(gain, 0.5), gain * 0.99
    return h


@unlike("changes from step to step")
def toggles(m, x):
    h, is_odd = zeros(x), False
    for frame in x:
        h, is_odd = m.step(frame, -h if is_odd else h), not is_odd
    return h


@unlike("changes from step to step")
def takes_from_an_iterator(m, x):
    gains = itertools.chain(itertools.repeat(1, 100), itertools.repeat(2))
    return _loop(m, x, lambda t, h: h * next(gains))


@unlike("whose state cannot be seen")
def takes_from_a_generator(m, x):
    gains = (1 + (k > 100) for k in itertools.count())
    return _loop(m, x, lambda t, h: h * next(gains))


@unlike("changes from step to step")
def draws(m, x):
    draw = random.Random(0).random
    return _loop(m, x, lambda t, h: h / 2 if draw() < 0.01 else h)


@unlike("from a seed")
def seeds_itself(m, x):
    random.seed(0)
    return _loop(m, x, lambda t, h: h / 2 if random.random() < 0.01 else h)


@unlike("changes from step to step")
def fills_a_queue(m, x):
    waiting = queue.Queue()
    return _loop(m, x, lambda t, h: waiting.put(0) or (h / 2 if waiting.qsize() > 100 else h))


@unlike("changes from step to step")
def keeps_a_log(m, x):
    log = []
    return _loop(m, x, lambda t, h: log.append("step") or (h / 2 if len(log) > 100 else h))


@unlike(_NUMBER)
def measures_its_outputs(m, x):
    outputs = [zeros(x)]
    for frame in x:
        outputs.append(m.step(frame, outputs[-1]) / (2 if len(outputs) > 100 else 1))
    return outputs[-1]


@unlike(_NUMBER)
def reads_all_its_outputs(m, x):
    outputs = [zeros(x)]
    for frame in x:
        outputs.append(m.step(frame, sum(outputs[-100:])))
    return outputs[-1]


@unlike("shape")
def reads_all_frames_so_far(m, x):
    return _loop(m, x, lambda t, h: h * x[: t + 1].mean())


@unlike("in place")
def changes_what_it_has_collected(m, x):
    h, outputs = zeros(x), []
    for frame in x:
        h += m.step(frame, h)
        outputs.append(h)
    return torch.stack(outputs)


@unlike("in place")
def changes_its_input_later(m, x):
    x, last = x.clone(), None
    for frame in x:
        last = frame
    x *= 2
    return last


@unlike("in place")
def changes_its_last_output(m, x):
    h, outputs = zeros(x), []
    for frame in x:
        outputs.append(h := m.step(frame, h))
    h.zero_()
    return torch.stack(outputs), h


@unlike("`T` dynamic")
def takes_some_steps(m, x):
    h = zeros(x)
    for frame in itertools.islice(x, 100):
        h = m.step(frame, h)
    return h


@unlike("`T` dynamic")
def keeps_some_outputs(m, x):
    h, outputs = zeros(x), []
    for frame in x:
        outputs.append(h := m.step(frame, h))
    return torch.stack(outputs[-100:])


@unlike("which object")
def knows_its_first_state(m, x):
    h = before = start = zeros(x)
    for frame in x:
        h, before = m.step(frame, h) + (1 if before is start else before), h
    return h


@unlike("which object")
def looks_a_tensor_up(m, x):
    h, ring = zeros(x), deque(m.h0 * k for k in range(20))
    gains = {ring[0]: 2}
    for frame in x:
        ring.rotate()
        h = m.step(frame, h) * gains.get(ring[0], 1)
    return h


_PHASES = [object() for _ in range(100)]
_FINAL = _PHASES[-1]


@unlike("`phase` changes")
def goes_through_sentinels(m, x):
    h, phase, following = zeros(x), _PHASES[0], dict(itertools.pairwise(_PHASES))
    for frame in x:
        h, phase = m.step(frame, h) * (2 if phase is _FINAL else 1), following.get(phase, _FINAL)
    return h


@unlike("`bias.uses` changes")
def counts_on_a_tensor(m, x):
    h, bias = zeros(x), m.h0.clone()
    bias.uses = 0
    for frame in x:
        bias.uses += 1
        h = m.step(frame, h) + (bias if bias.uses > 100 else 0)
    return h


@unlike("changes from step to step")
def finds_more_locals(m, x):
    h = zeros(x)
    for frame in x:
        h = m.step(frame, h) + locals().get("third", 0)
        if "second" in locals():
            third = locals()["second"]
        if "first" in locals():
            second = locals()["first"]
        first = h
    return h


@unlike("changes a list while")
def changes_what_it_goes_over(m, x):
    h, frames = None, list(x)
    for frame in frames:
        if h is None:
            frames.reverse()
        h = m.gru(frame, h)
    return h


@unlike("strides")
def tests_a_layout(m, x):
    h, waiting = zeros(x), deque(x[0] * k for k in range(20))
    for frame in x:
        oldest = waiting.popleft()
        h = m.step(oldest, h) + (0 if oldest.is_contiguous() else 1)
        waiting.append(frame.t().contiguous().t())
    return h
