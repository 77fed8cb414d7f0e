"""`to_torch` gives a module that trains as its twin in PyTorch does."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, one_line
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from twins import lively

import cgraph
from cgraph.runtime.training.passes import Passes

SOURCE = """graph net(x: f32[N, 4, T]) -> (scores, last) {
  frames, last = x |> conv1d(8, 3, bias=false, name="conv") |> batch_norm(name="norm") |> softplus
    |> permute([2, 0, 1]) |> gru(8, name="rnn")
  scores = frames |> linear(5, name="head") |> log_softmax(-1)
}"""


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 8, 3, bias=False), nn.BatchNorm1d(8)
        self.rnn, self.head = nn.GRU(8, 8), nn.Linear(8, 5)

    def forward(self, x):
        frames, last = self.rnn(F.softplus(self.norm(self.conv(x))).permute(2, 0, 1))
        return self.head(frames).log_softmax(-1), last


def pair(device="cpu", precision="f64"):
    twin = lively(Twin()).to(device, torch.float64 if precision == "f64" else torch.float32).train()
    return cgraph.compile_source(SOURCE, weights=twin.state_dict(), precision=precision, device=device).to_torch(), twin


def batch(module, seed=0):
    like = next(module.parameters())
    return torch.randn(3, 4, 7 + seed, generator=torch.Generator().manual_seed(seed)).to(like.device, like.dtype)


def loss_of(module, seed=0):
    scores, last = module(batch(module, seed))
    return -scores[..., 0].mean() + last.square().mean()


def assert_same(ours, theirs, tolerance=1e-9):
    theirs = {name: each for name, each in dict(theirs).items() if not name.endswith("num_batches_tracked")}
    assert dict(ours).keys() == theirs.keys()
    for name, each in dict(ours).items():
        assert (each is None) == (theirs[name] is None), name
        if each is not None:
            assert_close(each.detach().cpu(), theirs[name].detach().cpu(), tolerance, name)


def gradients(module):
    return {name: each.grad for name, each in module.named_parameters()}


def by_hand(parameters):
    def step():
        for each in parameters:
            each.data -= 0.1 * each.grad

    return step


STEPS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9).step,
    "fused adam": lambda parameters: torch.optim.Adam(parameters, 0.01, fused=True).step,
    "through data": by_hand,
}


@pytest.mark.parametrize("optimiser", STEPS)
def test_it_follows_its_twin_and_compiles_once(optimiser, device, monkeypatch):
    modules, made, original = pair(device), [], Passes.__init__
    monkeypatch.setattr(Passes, "__init__", lambda *given, **named: made.append(original(*given, **named)))
    for module in modules:
        step = STEPS[optimiser]([*module.parameters()])
        for seed in range(4):
            module.zero_grad()
            loss_of(module, seed).backward()
            step()
    assert len(made) == 1
    assert_same(*(module.state_dict() for module in modules), 1e-7)
    assert_same(*({"loss": loss_of(module.eval())} for module in modules), 1e-7)


def test_gradients_accumulate_over_two_calls_and_two_backward_passes(device):
    modules = pair(device)
    for module in modules:
        (total := loss_of(module, 0) + loss_of(module, 1)).backward(retain_graph=True)
        total.backward()
        loss_of(module, 2).backward()
    assert_same(*map(gradients, modules))
    assert_same(*(module.state_dict() for module in modules))


def test_a_later_call_may_move_the_statistics_that_a_backward_pass_needs(device):
    ours, twin = pair(device)
    loss = loss_of(ours.eval())
    loss_of(ours.train())
    loss.backward()
    twin.norm.eval()  # cuDNN's GRU has a gradient only in training
    loss_of(twin).backward()
    assert_same(gradients(ours), gradients(twin))


def test_what_is_frozen_or_unused_gets_no_gradient(device):
    modules = pair(device)
    for module in modules:
        module.conv.requires_grad_(False)
        module.norm.eval()
        module(batch(module))[1].sum().backward()
    assert modules[0].head.weight.grad is None
    assert_same(*map(gradients, modules))
    assert_same(*(module.state_dict() for module in modules))


def test_an_input_gets_its_gradient_in_its_own_type(device):
    ours, twin = pair(device)
    inputs = [batch(ours).float().transpose(0, 2).contiguous().requires_grad_() for _ in range(2)]
    ours.requires_grad_(False)(x=inputs[0].transpose(0, 2)).scores.square().sum().backward()
    twin(inputs[1].transpose(0, 2).double())[0].square().sum().backward()
    assert inputs[0].grad.dtype == torch.float32
    assert_same(*({"x": each.grad} for each in inputs), 1e-6)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_runs_without_autograd(context, device):
    with context():
        ours, theirs = (loss_of(module) for module in pair(device))
    assert not ours.requires_grad and torch.allclose(ours, theirs)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 8e-2)])
def test_autocast_sets_the_precision_and_leaves_the_parameters_in_f32(dtype, tolerance, device):
    ours, twin = pair(device, None)
    scaler, optimiser = torch.amp.GradScaler(device, init_scale=256), torch.optim.SGD(ours.parameters(), 0.1)
    with torch.autocast(device, dtype):
        assert ours.eval()(batch(ours)).scores.dtype == dtype
        loss = loss_of(ours.train())
    scaler.scale(loss).backward()
    scaler.unscale_(optimiser)
    loss_of(twin).backward()
    assert {each.grad.dtype for each in ours.parameters()} == {torch.float32}
    assert_same(gradients(ours), gradients(twin), tolerance)


def test_a_scaler_sees_an_overflow_and_skips_the_step(device):
    ours, _ = pair(device, "f16")
    scaler, optimiser = torch.amp.GradScaler(device, init_scale=2.0**20), torch.optim.SGD(ours.parameters(), 0.1)
    before = copy.deepcopy(dict(ours.named_parameters()))
    scaler.scale(loss_of(ours).float()).backward()
    scaler.step(optimiser)
    scaler.update()
    assert scaler.get_scale() == 2.0**19 and {each.dtype for each in before.values()} == {torch.float32}
    assert_same(ours.named_parameters(), before, 0)


def test_slow_statistics_do_not_stall_in_half_precision():
    module = one_line("x: f32[N, 1]", 'batch_norm(x, momentum=0.001, name="n")', precision="bf16").to_torch()
    module.n.running_mean.fill_(1)
    for _ in range(100):
        module(torch.full((4, 1), 2.0))
    assert module.n.running_mean.item() == pytest.approx(2 - 0.999**100, 1e-4)


def test_converting_the_module_converts_the_program():
    ours, twin = (module.double() for module in pair(precision=None))
    assert_same({"loss": loss_of(ours)}, {"loss": loss_of(twin)})
    assert ours.bfloat16()(batch(ours)).scores.dtype == torch.bfloat16


def test_state_dicts_go_both_ways_and_back_into_a_model(tmp_path):
    ours, twin = pair()
    ours.load_state_dict(lively(twin, 1).state_dict())
    loss_of(ours)
    twin.load_state_dict(ours.state_dict())
    cgraph.compile_source(SOURCE, weights=ours.state_dict(), precision="f64", device="cpu").save(
        tmp_path / "m.safetensors"
    )
    x = batch(ours)
    for other in (ours.eval(), cgraph.load(tmp_path / "m.safetensors", device="cpu")):
        assert_same({"y": other(x)[0]}, {"y": twin.eval()(x)[0]})


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, saved_and_loaded, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_has_weights_of_its_own(copied):
    ours, twin = pair()
    loss_of(ours.eval())
    other = copied(ours)
    ours.head.weight.data.zero_()
    assert_same({"loss": loss_of(other)}, {"loss": loss_of(twin.eval())})


@pytest.mark.parametrize(
    "change", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), parametrizations.weight_norm]
)
def test_a_weight_that_pytorch_computes_is_never_stale(change):
    modules = pair()
    for module in modules:
        change(module.head)
        for seed in range(2):
            module.zero_grad()
            loss_of(module, seed).backward()
            by_hand([*module.parameters()])()
    assert_same(*map(gradients, modules))


def test_a_weight_may_have_any_name():
    names = ["type", "forward.weight", "a", "a.b", "onnx::Conv_1", "training"]
    declared = " ".join(f'weight w{k}: f32[], name="{name}"' for k, name in enumerate(names))
    module = one_line("x: f32[]", "x" + "".join(f" * w{k}" for k in range(len(names))), declared + " ").to_torch()
    module.load_state_dict(dict.fromkeys(names, torch.tensor(2.0)))
    module(torch.tensor(1.0)).backward()
    assert gradients(module) == dict.fromkeys(names, 32)


def test_dropout_follows_the_mode_and_pytorch_s_seed(device):
    module = one_line("x: f32[N]", "dropout(x * x)", device=device).to_torch()
    x = torch.ones(200, device=device, requires_grad=True)

    def drawn(run=module):
        torch.manual_seed(0)
        return run(x)

    assert torch.equal(drawn(), drawn()) and not torch.equal(drawn(), module(x))
    (y := drawn(lambda x: checkpoint(module, x, use_reentrant=False))).sum().backward()
    assert torch.equal(x.grad, 2 * y) and torch.equal(module.eval()(x), x)


def test_lengths_may_be_a_list_and_results_may_be_integers(device):
    source = "graph g(x: f32[N, T], n: i32[N]) -> (y, m) { y = with_lengths(x, n, 1) * 2  m = lengths_of(y) }"
    x = torch.ones(2, 3, device=device, requires_grad=True)
    y, m = cgraph.compile_source(source, device=device).to_torch()(x, [1, 3])
    y.sum().backward()
    assert m.tolist() == [1, 3] and x.grad.tolist() == [[2, 0, 0], [2, 2, 2]]


def test_a_second_derivative_is_refused():
    ours, _ = pair()
    with pytest.raises(cgraph.InputError, match="no second derivatives"):
        torch.autograd.grad(loss_of(ours), ours.head.weight, create_graph=True)


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    loss = loss_of(ours := pair()[0])
    with torch.no_grad():
        ours.head.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_module_that_no_longer_fits_its_program_is_refused():
    ours, _ = pair()
    with pytest.raises(cgraph.InputError, match="`x` must be f64"):
        ours(torch.ones(2, 5, 9))
    with pytest.raises(cgraph.InputError, match="`x` is on meta, but the module runs on cpu"):
        ours(torch.ones(2, 4, 9, device="meta"))
    ours.head.bias = nn.Parameter(torch.ones(1))
    with pytest.raises(cgraph.WeightError, match=r"`head.bias` must have the shape \[5\]"):
        loss_of(ours)
    ours.head = nn.Linear(8, 5)
    with pytest.raises(cgraph.WeightError, match="`head` only holds weights"):
        loss_of(ours)


def test_a_choice_by_a_weight_is_refused_since_it_would_go_stale():
    module = one_line("x: f32[2]", "cond(sum(linear(x, 1)) > 0, x, -x)").to_torch()
    with pytest.raises(cgraph.CompileError, match="which training may change"):
        module(np.ones(2))


def train_with_others(rank, store, results):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    modules = pair()
    for module in modules:
        parallel = nn.parallel.DistributedDataParallel(module)
        optimiser = torch.optim.SGD(parallel.parameters(), 0.1)
        for step in range(3):
            optimiser.zero_grad()
            loss_of(parallel, 2 * step + rank).backward()
            optimiser.step()
    torch.save([dict(module.named_parameters()) for module in modules], results / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_processes_train_one_model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_with_others, (tmp_path / "store", tmp_path), 2)
    (ours, twin), (other, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_same(ours, twin)
    assert_same(ours, other, 0)


@pytest.mark.gpu
def test_a_whole_step_replays_in_the_caller_s_cuda_graph():
    ours, twin = pair("cuda")
    x, stream, graph = batch(ours), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step(module):
        module.zero_grad()
        module(x)[0].square().mean().backward()
        by_hand([*module.parameters()])()

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step(ours)
    for _ in range(2):
        graph.replay()
    for _ in range(3):
        step(twin)
    assert_same(ours.state_dict(), twin.state_dict(), 1e-7)


@pytest.mark.gpu
def test_steps_keep_no_memory_and_survive_an_emptied_cache(monkeypatch):
    from cgraph.runtime.cuda.context import Context
    from cgraph.runtime.cuda.device.memory import Memory

    (ours, twin), captures, capture = pair("cuda"), [], Context.capture
    monkeypatch.setattr(
        Context, "capture", lambda *given, **named: captures.append(capture(*given, **named)) or captures[-1]
    )
    x, held = torch.randn(512, 4, 700, dtype=torch.float64, device="cuda"), Memory.held
    expected = torch.autograd.grad(twin(x)[0].square().mean(), [*twin.parameters()])
    expected = dict(zip(dict(twin.named_parameters()), expected))
    for step in range(12):
        ours.zero_grad()
        if step >= 6:  # its graphs outlive the memory that they were captured with
            torch.cuda.empty_cache()
        ours(x)[0].square().mean().backward()
        assert_same(gradients(ours), expected)
    assert captures and Memory.held - held < x.nbytes / 10


@pytest.mark.gpu
def test_a_parameter_may_lie_at_any_address():
    ours, twin = pair("cuda")
    for each in ours.parameters():
        each.data = torch.cat([each.data.new_zeros(1), each.data.flatten()])[1:].view_as(each)
    for module in (ours, twin) * 3:
        loss_of(module).backward()
    assert_same(gradients(ours), gradients(twin))


@pytest.mark.gpu
def test_it_moves_between_devices():
    ours, twin = pair()
    for device in ("cuda", "cpu"):
        assert_same({"loss": loss_of(ours.to(device))}, {"loss": loss_of(twin.to(device))})
