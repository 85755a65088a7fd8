"""The pretend device itself: it computes what the CPU does, counts bytes, and catches planted faults.

A process takes a moment to start, so the cases share one, which runs each and returns what it raised.
"""

import copy
import io
import traceback

import pytest
import torch
import torch.nn.functional as F
from support import pretend, runs
from support.pretend import shim, streams
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

MB = 10**6
CASES = []


def case(function):
    CASES.append(function)
    return function


def run_cases():
    failures = {}
    for function in CASES:
        try:
            function()
        except (Exception, pytest.fail.Exception):
            failures[function.__name__] = traceback.format_exc()
        torch.cuda.synchronize()
    return failures


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def waits_of(action):
    first = len(streams.waits)
    action()
    return streams.waits[first:]


@case
def a_tensor_left_on_the_cpu_is_refused():
    for fault in (
        lambda: ones(3) + torch.ones(3),
        lambda: torch.cat([ones(3), torch.ones(3)]),
        lambda: nn.Linear(3, 3)(ones(2, 3)),
        lambda: torch.ones(3)[ones(1, dtype=torch.long)],
        lambda: torch.ones(()).add_(ones()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            fault()
    assert (ones(3) * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]


@case
def numpy_is_refused():
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        ones(3).numpy()


@case
def draws_need_a_generator_of_their_own_device():
    with pytest.raises(RuntimeError, match="'cuda' device type for generator"):
        torch.randn(3, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="'cpu' device type for generator"):
        torch.randn(3, generator=torch.Generator("cuda"))
    own, host = torch.Generator("cuda").manual_seed(1), torch.get_rng_state()
    torch.cuda.manual_seed(1)
    first, second = (torch.randn(3, device="cuda") for _ in range(2))
    assert first.equal(torch.randn(3, device="cuda", generator=own)) and not first.equal(second)
    assert torch.get_rng_state().equal(host)


@case
def a_storage_counts_once_until_its_last_view_dies():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    whole = ones(MB)
    view = whole[:10].view(2, 5)
    del whole
    assert torch.cuda.memory_allocated() - before == 4 * MB
    assert torch.cuda.mem_get_info() == (96 * MB - before, torch.cuda.get_device_properties(0).total_memory)
    view.untyped_storage().resize_(40)
    assert torch.cuda.memory_allocated() - before == 40 and view.tolist() == [[1] * 5] * 2
    del view
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before == 4 * MB + 40


@case
def more_than_the_card_has_is_refused():
    held = ones(15 * MB)
    with pytest.raises(torch.OutOfMemoryError):
        held + 1


@case
def pinned_memory_is_counted_apart():
    before = shim.pinned_usage().live
    held = [
        torch.empty(MB, pin_memory=True),
        torch.ones(MB).pin_memory(),
        ones(MB).to("cpu", non_blocking=True),
    ]
    assert all(tensor[5:].is_pinned() for tensor in held) and not torch.ones(3).is_pinned()
    assert shim.pinned_usage().live - before == 12 * MB


@case
def each_wait_is_listed_with_its_line():
    x, pinned = ones(3), torch.ones(3).pin_memory()
    for action in (
        lambda: x.sum().item(),
        lambda: x.tolist(),
        lambda: x.cpu(),
        lambda: x[x > 0],
        lambda: x[[0, 1]],
        lambda: x.nonzero(),
        lambda: pinned.cuda(),
        lambda: torch.tensor([1.0], device="cuda"),
        lambda: torch.ones(3).copy_(x, non_blocking=True),
        lambda: torch.cuda.current_stream().record_event().synchronize(),
    ):
        (wait,) = waits_of(action)
        assert wait.endswith(f"test_device.py:{action.__code__.co_firstlineno}")
    assert not waits_of(lambda: pinned.copy_(torch.ones(3).to("cuda", non_blocking=True), non_blocking=True))


@case
def a_tensor_from_another_stream_needs_a_wait():
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.cuda.stream(side):
        early = ones(3)
        event = side.record_event()
        late = ones(3)
    with pytest.raises(pretend.StreamRace, match="reads a tensor"):
        early + 1
    main.wait_event(event)
    early + 1
    with pytest.raises(pretend.StreamRace, match="reads a tensor"):
        late + 1
    with torch.cuda.stream(side), pytest.raises(pretend.StreamRace, match="writes a tensor"):
        early.zero_()
    main.wait_stream(side)
    late + 1


@case
def two_streams_may_write_two_halves():
    whole = torch.empty(2, 3, device="cuda")
    whole[0].zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        whole[1].zero_()
    torch.cuda.synchronize()
    assert not whole.any()


@case
def memory_that_another_stream_uses_is_freed_with_record_stream():
    def hand_over(record):
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        with torch.cuda.stream(side):
            fetched = ones(3)
        main.wait_stream(side)
        fetched + 1
        if record:
            fetched.record_stream(main)
        del fetched
        with torch.cuda.stream(side):
            ones(3)

    hand_over(record=True)
    with pytest.raises(pretend.StreamRace, match="record_stream"):
        hand_over(record=False)


def saved_by(action):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        action()
    return saved


@case
def attention_never_holds_its_scores():
    q, mask = ones(1, 2, 512, 8, requires_grad=True), ones(1, 1, 1, 512, dtype=torch.bool)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    F.scaled_dot_product_attention(q, q, q, mask, dropout_p=0.1).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 8 * q.nbytes


@case
def autocast_and_dropout_are_cudas():
    x = ones(4, 8, requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        half = F.linear(x, x)
        assert half.dtype == torch.bfloat16
        assert F.layer_norm(half, [4]).dtype == half.softmax(-1).dtype == torch.float32
    assert [saved.dtype for saved in saved_by(lambda: F.dropout(x))] == [torch.bool]


@case
def values_and_gradients_are_the_cpus():
    mask = torch.rand(5, 5).fill_diagonal_(1) > 0.5
    for function in (
        lambda x, w: F.scaled_dot_product_attention(x, x * w, x + w, mask.to(x.device)),
        lambda x, w: F.scaled_dot_product_attention(x, x * w, x + w, is_causal=True, scale=0.3),
        lambda x, w: F.scaled_dot_product_attention(x, x, x, (x * w)[..., :5]),
        lambda x, w: F.rms_norm(x, [8], w),
        lambda x, w: F.group_norm(F.conv2d(x, w.view(2, 4, 1, 1)), 2),
    ):
        inputs, found = [torch.randn(2, 4, 5, 8), torch.randn(8)], []
        for device in ("cpu", "cuda"):
            leaves = [tensor.to(device).detach().requires_grad_() for tensor in inputs]
            out = function(*leaves)
            found.append([out, *torch.autograd.grad(out.sin().sum(), leaves)])
        torch.testing.assert_close(*found, check_device=False, atol=1e-4, rtol=1e-4)


@case
def attentions_backward_pass_drops_what_its_forward_pass_did():
    q, v = torch.randn(1, 1, 6, 6, device="cuda"), torch.eye(6, device="cuda")[None, None].requires_grad_()
    weights = F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)
    weights.backward(v.detach())
    assert (weights == 0).any()
    torch.testing.assert_close(v.grad, weights.mT)


@case
def modules_move_copy_and_save():
    layer = nn.Linear(3, 3)
    weight, values = layer.weight, layer.weight.tolist()
    assert layer.cuda().weight is weight and copy.deepcopy(layer).weight.tolist() == values
    torch.save(layer.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))["weight"]
    assert loaded.is_cuda and loaded.tolist() == values


@case
def fake_and_meta_tensors_take_no_memory():
    torch.cuda.reset_peak_memory_stats()
    for device in ("cpu", "cuda", "meta"):
        with FakeTensorMode():
            x = torch.empty(1, 2, 10 * MB, 8, device=device, requires_grad=True)
            F.linear(x, x[0, 0, :8]).sum().backward()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 100


@case
def bitsandbytes_runs_its_cpu_kernels():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(64, 64)
    found, expected = (dequantize_4bit(*quantize_4bit(w, quant_type="nf4")) for w in (weight.cuda(), weight))
    assert found.is_cuda and found.cpu().equal(expected)


@pytest.fixture(scope="module")
def failures():
    return pretend.call(run_cases, memory_gb=0.1).value


@pytest.mark.parametrize("name", [function.__name__ for function in CASES])
def test_on_the_device(name, failures):
    assert name not in failures, failures[name]


def test_a_call_raises_what_its_function_did():
    with pytest.raises(torch.OutOfMemoryError):
        pretend.call(ones, MB, memory_gb=0.001)


CHATTY = """
from cineloom import TASK, DiffusionTask

@TASK.register_class()
class Chatty(DiffusionTask):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        print(loss.mean().item())
        return loss
"""


def test_a_second_wait_in_an_update_fails_the_job(clips, tmp_path):
    (plugin := tmp_path / "chatty.py").write_text(CHATTY)
    with pytest.raises(AssertionError, match=r"(?s)waited for the device 2 times.*chatty.py:8"):
        pretend.train(tmp_path / "run", clips, f"imports=[{plugin}]", "task.type=Chatty", "train.steps=1")


def test_a_job_with_loader_workers_reports_its_bytes_and_waits(clips, tmp_path):
    result = pretend.train(tmp_path, clips, "data.num_workers=1", "train.steps=2")
    assert [len(update.waits) for update in result.updates] == [1, 1]
    state = sum(tensor.nbytes for tensor in runs.tensors(tmp_path).values())
    assert result.peak_bytes >= result.updates[1].peak_bytes > state
    assert result.pinned_bytes >= 2 * 4 * 16 * 16 * 3
