"""Two real gloo processes. They are started once, and run each of the `check_` functions."""

import contextlib
import copy
import datetime
import itertools
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from floodingx_ext import (
    AccordanceMonitor,
    AccordanceTracker,
    Flooding,
    accordance,
    class_gradients,
    combine,
    cosine_matrix,
    flood,
    gram,
)
from tests import reference
from tests.accordance.test_tracker import expected, make_batches, tracked
from tests.losses import CLASS_WEIGHTS, weighted
from tests.models import assert_same_grads, loss_of, make_batch, make_model, rows_loss
from tests.monitor.foreign import sync_batch_norm
from tests.monitor.helpers import Net, advised, masked_gradients, mean_cosine
from tests.monitor.test_loops import expected as monitored
from tests.reference import assert_near, flatten, run_python
from tests.training.test_class_gradients import Awkward


def joined(batches):
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def assert_same_on_all_ranks(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    torch.testing.assert_close(*values, rtol=0, atol=0)


def check_the_monitor_reads_each_rank_and_leaves_ddp_alone(rank):
    variants = [{}, {"find_unused_parameters": True}, {"static_graph": True}]
    for options, is_coupled in itertools.product(variants, [False, True]):
        norm = torch.nn.BatchNorm1d(3) if is_coupled else torch.nn.Identity()
        model = torch.nn.Sequential(make_model(), norm)
        local, plain = copy.deepcopy(model), copy.deepcopy(model)
        ddp, plain = (DistributedDataParallel(m, **options) for m in (model, plain))
        monitor = AccordanceMonitor(ddp)
        for step in range(3):
            batches = [make_batch([0, 1, 2, 1, 0]), make_batch([1, 1, step % 2])]
            x, y = batches[rank]
            for module in (ddp, plain):
                module.zero_grad()
            with monitor(y):
                loss_of(ddp)((x, y)).backward()
            loss_of(plain)((x, y)).backward()
            assert_same_grads(ddp, plain)
            if len(y.unique()) > 1:
                logits = local(x)
                loss = torch.nn.functional.cross_entropy(logits, y)
                expected = mean_cosine(masked_gradients(local, [logits], loss, y))
                assert monitor.metrics()["accordance"] == pytest.approx(expected, abs=1e-5)
            else:
                assert monitor.metrics() == {"measured_steps": 0, "skipped_steps": 1}


def check_the_monitor_ignores_an_output_that_ddp_finds_unused(_):
    def forward(self, x):
        return self.body(x), self.unused(x)[None]

    model = Net(forward, body=make_model(), unused=torch.nn.Linear(6, 8)).float()
    ddp, (x, y) = DistributedDataParallel(model, find_unused_parameters=True), make_batch([0, 1, 2])
    monitor, local = AccordanceMonitor(ddp), copy.deepcopy(model.body)
    with monitor(y):
        torch.nn.functional.cross_entropy(ddp(x)[0], y).backward()
    assert monitor.metrics()["accordance"] == pytest.approx(monitored(local, (x, y)), abs=1e-5)


class Averaging(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(size := grad.new_ones(()))
        return grad / size


def check_the_monitor_never_repeats_what_communicates(rank):
    def forward(self, x):
        return self.last(self.between(self.first(x)))

    batch = make_batch([[0, 1, 2, 1], [1, 0, 1, 1]][rank])
    for name, between in ("SyncBatchNorm", sync_batch_norm), ("Averaging", Averaging.apply):
        parts = {"first": torch.nn.Linear(6, 4), "last": torch.nn.Linear(4, 3)}
        model = Net(forward, **parts, between=between).float()
        ddp, plain = (DistributedDataParallel(m) for m in (model, copy.deepcopy(model)))
        loss_of(plain)(batch).backward()
        with pytest.raises(ValueError, match="communicate") as caught:  # noqa: SIM117, PT012
            with AccordanceMonitor(ddp, trust={name: "repeatable"})(batch[1]):
                loss = loss_of(ddp)(batch)
                loss.backward()
        if name == "SyncBatchNorm":  # that is known, and so refused before the pass
            loss.backward()
        assert_same_grads(ddp, plain)
        ddp.zero_grad()
        monitor = AccordanceMonitor(ddp, **advised(caught.value, "parameters"))
        with monitor(batch[1]):
            loss_of(ddp)(batch).backward()
        assert_same_grads(ddp, plain)
        hidden = between(model.first(batch[0])).detach()
        wanted = monitored(copy.deepcopy(model.last), (hidden, batch[1]))
        assert monitor.metrics()["accordance"] == pytest.approx(wanted, abs=1e-5)


def check_the_lightning_callback_measures_each_rank_under_ddp(rank):
    lightning = pytest.importorskip("lightning")
    from floodingx_ext.lightning import AccordanceCallback
    from tests.training.test_frameworks import Module

    batches = [make_batch([0, 1, 2, 1]), make_batch([1, 0, 1, 1])]
    loader, states = torch.utils.data.DataLoader([batches[rank]], None), []
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options |= {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False, "max_steps": 1}
    for callback in (lightning.Callback(), AccordanceCallback()):
        trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], **options)
        trainer.fit(module := Module(), loader)
        states.append(module.state_dict())
    torch.testing.assert_close(*states)
    wanted = monitored(make_model(), batches[rank])
    assert trainer.callback_metrics["accordance"].item() == pytest.approx(wanted, abs=1e-5)


def check_add_to_steps_as_ddp_does(rank):
    for wrap in (lambda ddp: ddp, lambda ddp: torch.compile(ddp, backend="eager")):
        model = make_model()
        ours, plain = (DistributedDataParallel(copy.deepcopy(model)) for _ in range(2))
        optimizers = [torch.optim.SGD(ddp.parameters(), 0.3) for ddp in (ours, plain)]
        for step in range(6):
            batch = [make_batch([0, 1, 2]), make_batch([1, 1])][rank]
            with contextlib.ExitStack() as stack:
                for ddp in (ours, plain) if step % 2 == 0 else ():
                    stack.enter_context(ddp.no_sync())
                gradient = torch.autograd.grad(loss_of(ours)(batch), list(ours.parameters()))
                combine([gradient], [0.5], add_to=wrap(ours))
                (0.5 * loss_of(plain)(batch)).backward()
            assert_same_grads(ours, plain)
            for optimizer in optimizers if step % 2 else ():
                optimizer.step()
                optimizer.zero_grad()
        assert_same_on_all_ranks(list(ours.parameters()))


def check_add_to_never_guesses_whether_parameters_are_shared(rank):
    ddp = DistributedDataParallel(torch.nn.Linear(1, 1))
    gradient = [torch.full((1, 1), 1.0 + rank), torch.ones(1) if rank else None]
    for add_to in (ddp.module, ddp.parameters(), torch.nn.Sequential(ddp)):
        with pytest.raises(ValueError, match="process_group=False"):
            combine([gradient], [1], add_to=add_to)
    assert ddp.module.weight.grad is None
    combine([gradient], [1], add_to=ddp, process_group=False)
    assert ddp.module.weight.grad.item() == 1 + rank
    ddp.zero_grad()
    combine([gradient], [1], add_to=ddp.parameters(), process_group=dist.group.WORLD)
    assert [parameter.grad.item() for parameter in ddp.parameters()] == [1.5, 0.5]


def check_each_rank_of_fsdp2_measures_its_own_rows_the_fast_way(rank):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 1, "head_dim": 8, "use_cache": False}
    local = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes))
    for syncs, checkpoints in itertools.product([True, False], repeat=2):
        model, plain = copy.deepcopy(local), copy.deepcopy(local)
        for own in (model, plain):
            if checkpoints:
                own.gradient_checkpointing_enable({"use_reentrant": False})
            sharded(own, *own.model.layers)
        monitor = AccordanceMonitor(model)
        for step in range(3):  # each of two micro-batches, which the monitor learns in the first
            ids, labels = torch.randint(1, 20, (2, 4, 5))[rank], [[0, 1, 2, 1], [1, 1, 0, 0]][rank]
            for own in (model, plain):
                with torch.no_grad():
                    own(ids)  # this leaves the root's parameters gathered
                for half in (slice(2), slice(2, 4)):
                    own.set_requires_gradient_sync(syncs or bool(half.start))
                    with monitor(labels[half]) if own is model else contextlib.nullcontext():
                        own(ids[half], labels=ids[half]).loss.backward()
            grads = [[p.grad.to_local() for p in own.parameters()] for own in (model, plain)]
            torch.testing.assert_close(*grads)
            output = local(ids, labels=ids)
            wanted = mean_cosine(masked_gradients(local, [output.logits], output.loss, labels))
            assert (
                monitor.metrics().get("accordance") == pytest.approx(wanted, abs=1e-5) or not step
            )
            model.zero_grad(set_to_none=syncs)
            plain.zero_grad()
        assert monitor.explain().startswith("24 of 24 parameters take the fast way")


def sharded(model, *layers):
    from torch.distributed.fsdp import fully_shard

    for module in (*layers, model):
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    return model


def check_fsdp2_steps_that_end_inside_the_block_are_not_joined(_):
    model, batch = sharded(make_model()), make_batch([0, 1, 2])
    monitor, optimizer = AccordanceMonitor(model, every=2), torch.optim.SGD(model.parameters())
    for _ in range(5):
        with monitor(batch[1]):
            loss_of(model)(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert monitor.metrics()["measured_steps"] == 3


def check_fsdp2_refuses_masked_passes_with_a_way_on(_):
    def step(**options):
        model = sharded(copy.deepcopy(local))
        monitor = AccordanceMonitor(model, **options)
        with monitor(batch[1]):
            loss_of(model)(batch).backward()
        return monitor.metrics()["accordance"]

    local, batch = torch.nn.Sequential(make_model(), torch.nn.BatchNorm1d(3)), make_batch([0, 1, 2])
    with pytest.raises(ValueError, match="FSDP frees the weights") as caught:
        step()
    logits = local(batch[0])
    loss = torch.nn.functional.cross_entropy(logits, batch[1])
    wanted = mean_cosine(masked_gradients(local, [logits], loss, batch[1], "1"))
    assert step(**advised(caught.value, "parameters")) == pytest.approx(wanted, abs=1e-5)


def check_ddp_steps_equal_one_process_on_the_global_batch(rank):
    model, single = make_model(), make_model()
    for module in (model, single):
        module.register_buffer("marker", torch.zeros(1))  # makes DDP communicate in forward
    ddp = DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(m.parameters(), 0.3) for m in (model, single)]
    for step in range(6):
        batches = [make_batch([0, 1, 2, 1, 0]), make_batch([1, 1])]  # rank 1 lacks two classes
        whole = joined(batches)
        # Between the ranks' own losses, and in turn on either side of the global one.
        level = loss_of(single)(whole).item() + (-1) ** step * 1e-4
        model.marker += rank + 1
        split = class_gradients(rows_loss(ddp, batches[rank]), ddp.parameters(), batches[rank][1])
        assert_near(split.backward(level), loss_of(single)(whole).item())
        flood(loss_of(single)(whole), level).backward()
        assert_same_grads(model, single)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step % 2:  # DDP's own steps still work in between
            loss_of(ddp)(batches[rank]).backward()
            assert_same_on_all_ranks([p.grad for p in model.parameters()])
            model.zero_grad()
        assert_same_on_all_ranks(model.state_dict())


def check_ranks_are_weighted_by_their_rows_or_by_row_weights(rank):
    for is_stated in (False, True):
        batches = [make_batch([0, 0, 1, 2 if is_stated else 0]), make_batch([1, 1])]
        x, y = batches[rank]
        model, single = make_model(), make_model()
        stated = CLASS_WEIGHTS[y] if is_stated else None
        class_gradients(
            lambda rows, model=model, x=x, y=y: weighted(model(x[rows]), y[rows]),
            model,
            y,
            row_weights=stated,
        ).backward()
        parts = [joined(batches)] if is_stated else batches
        sum(weighted(single(part[0]), part[1]) * len(part[1]) / 6 for part in parts).backward()
        assert_same_grads(model, single)


def check_flooding_each_micro_batch_is_refused_under_ddp(rank):
    ddp, batch = DistributedDataParallel(make_model()), make_batch([0, 1])
    flooding = Flooding(ddp, 0.1)
    flooding(loss_of(ddp)(batch)).backward()
    with pytest.raises(RuntimeError, match="reverse_gradients"):
        flooding(loss_of(ddp)(batch)).backward()


def check_reverse_gradients_takes_one_sign_a_step_under_ddp_and_fsdp(_):
    from torch.distributed.fsdp import fully_shard

    batch, plain = make_batch([0, 1]), make_model()
    ddp = DistributedDataParallel(make_model(), gradient_as_bucket_view=True)
    sharded = fully_shard(make_model(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    (-loss_of(plain)(batch)).backward()
    for model in (sharded, ddp):
        flooding = Flooding(model, 5.0)
        for _ in range(3):  # as after steps that a GradScaler has skipped
            model.zero_grad(set_to_none=False)
            for _ in range(2):
                (loss := loss_of(model)(batch) / 2).backward()
            assert flooding.reverse_gradients(2 * loss)
    assert_same_grads(ddp, plain)
    grads = [parameter.grad.full_tensor() for parameter in sharded.parameters()]
    torch.testing.assert_close(grads, [parameter.grad for parameter in plain.parameters()])
    loss_of(ddp)(batch).backward()
    with pytest.raises(RuntimeError, match="once before the step"):
        flooding.reverse_gradients(1.0)


def check_a_parameter_that_only_one_rank_uses(rank):
    model = Awkward()
    model.table.sparse = False
    single, batches = copy.deepcopy(model), [make_batch([0, 2], 9), make_batch([1, 0, 1], 9)]
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    class_gradients(rows_loss(ddp, batches[rank]), ddp, batches[rank][1]).backward()
    loss_of(single)(joined(batches)).backward()
    assert_same_grads(model, single)


def check_flooding_has_one_sign_and_one_level(rank):
    model = make_model()
    model.register_buffer("marker", torch.zeros(1))
    ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    loss = torch.tensor([0.1, 0.5][rank], requires_grad=True)
    for level, slope in [(0.2, 1), (0.4, -1)]:
        assert torch.autograd.grad(Flooding(ddp, level)(loss), loss)[0] == slope

    torch.manual_seed(rank)
    batches = [make_batch([0, 1, 2] if rank else [0, 1]) for _ in range(4)]
    flooding = Flooding(ddp, "auto", loss_fn=loss_of(ddp), batches=batches)
    for batch in batches:
        optimizer.zero_grad()
        flooding(loss_of(ddp)(batch)).backward()
        optimizer.step()
    history = flooding.search.result().history
    assert len(history) == 4
    assert_same_on_all_ranks([(reading.loss, reading.accordance) for reading in history])
    assert_same_on_all_ranks(model.state_dict())


def check_trackers_merge(rank):
    batches = make_batches()  # only rank 1 sees the classes c and d, and parameter 1
    for grads, _ in batches[:3]:
        for gradient in grads:
            gradient[1] = None
            gradient[0] = gradient[0].contiguous(memory_format=torch.channels_last)
    own = tracked(batches[3:] if rank else batches[:3])
    for _ in ("first", "again: the own tracker is unchanged"):
        merged = own.merged()
        assert_near(merged.compute(), expected(batches))
        assert (merged.batches, own.batches) == (6, 3)
    assert_near(tracked(batches if rank else []).merged().compute(), expected(batches))
    with pytest.raises(ValueError, match="ranks track different parameters"):
        tracked(batches, parameters=[0, 1 + rank]).merged()


def sharded_and_whole_gradients(mesh_shape, names):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, single = make_model(), make_model()
    for module in (model, single):
        module.append(torch.nn.Linear(3, 1)).append(torch.nn.Linear(1, 3))  # an empty shard
    single.load_state_dict(model.state_dict())
    fully_shard(model, mesh=init_device_mesh("cpu", mesh_shape, mesh_dim_names=names))
    sharded, whole = [], []
    for label in (0, 1, 2, 0):
        batches = [make_batch([label] * 2) for _ in range(2)]
        loss_of(model)(batches[dist.get_rank()]).backward()
        sharded.append([p.grad for p in model.parameters()])
        model.zero_grad()
        whole.append(torch.autograd.grad(loss_of(single)(joined(batches)), single.parameters()))
    return model, sharded, whole


def check_fsdp2_gradients_give_the_unsharded_result(rank):
    from torch.distributed.tensor.debug import CommDebugMode

    for mesh in [((2,), ("shard",)), ((2, 1), ("replicate", "shard"))]:
        _, sharded, whole = sharded_and_whole_gradients(*mesh)
        flat, labels, ids = flatten(whole), [0, 1, 2, 0], [0, 0, 1, 1]
        with CommDebugMode() as communication:
            assert_near(gram(sharded), flat @ flat.T, 1e-5)
        assert {str(op) for op in communication.get_comm_counts()} == {"c10d.allreduce_"}
        assert_near(accordance(sharded, labels), reference.accordance(flat, labels))
        assert_near(
            accordance(sharded, labels, batches=ids), reference.accordance(flat, labels, ids)
        )
        first = reference.cosines(flatten([gradient[:1] for gradient in whole]))
        assert_near(cosine_matrix(sharded, per_parameter=True)[0], first, 1e-5)


def check_fsdp2_gradients_combine_and_differentiate_shard_by_shard(rank):
    def gathered(grads):
        return flatten([[tensor.full_tensor() for tensor in gradient] for gradient in grads])

    for mesh in [((2,), ("shard",)), ((2, 1), ("replicate", "shard"))]:
        model, sharded, whole = sharded_and_whole_gradients(*mesh)
        flat, weights = flatten(whole), [1.0, -2.0, 0.5, 3.0]
        expected = flat.new_tensor([weights]) @ flat
        assert_near(gathered([combine(sharded, weights)]), expected, 1e-5)
        for calls in (1, 2):
            combine(sharded, weights, add_to=model)
            assert_near(gathered([[p.grad for p in model.parameters()]]), calls * expected, 1e-5)
        leaves = [[tensor.requires_grad_() for tensor in gradient] for gradient in sharded]
        accordance(leaves, [0, 1, 0, 1], differentiable=True).backward()
        reference.cosines(flat.requires_grad_())[::2, 1::2].mean().backward()
        assert_near(gathered([[t.grad for t in row] for row in leaves]), flat.grad, 1e-5)


def check_fsdp2_steps_can_be_reversed(rank):
    model, sharded, whole = sharded_and_whole_gradients((2,), ("shard",))
    for parameter, grad in zip(model.parameters(), sharded[0], strict=True):
        parameter.grad = grad
    assert Flooding(model, 0.4).reverse_gradients([0.1, 0.5][rank])
    torch.testing.assert_close([-p.grad.full_tensor() for p in model.parameters()], list(whole[0]))


def check_what_cannot_work_is_refused_by_name(rank):
    from torch.distributed.tensor import DTensor, Partial

    model, sharded, whole = sharded_and_whole_gradients((2,), ("shard",))
    batch = make_batch([0, 1], 9)
    partial = DTensor.from_local(torch.ones(3), sharded[0][0].device_mesh, [Partial()])
    static, sparse = DistributedDataParallel(make_model(), static_graph=True), Awkward()
    for call, message in [
        (lambda: class_gradients(rows_loss(model, batch), model, batch[1]), "sharded by FSDP"),
        (lambda: AccordanceTracker().update(sharded[:2], [0, 1]), "DTensor, which the tracker"),
        (lambda: gram([sharded[0], whole[0]]), r"grads\[1\]\[0\] is of type Tensor among DTensors"),
        (lambda: gram([sharded[0], [None] * len(sharded[0])]), r"grads\[1\] holds no tensor"),
        (lambda: gram([partial, partial * 2]), "partial sums"),
        (lambda: class_gradients(rows_loss(static, batch), static, batch[1]), "static_graph"),
        (lambda: class_gradients(rows_loss(sparse, batch), sparse, batch[1]).backward(), "sparse"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


def launch(module, *arguments):
    """Run a module in two processes that meet on the loopback interface."""
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", module, *arguments]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    return run_python(*command, env=environment)


def leave():
    """End a process that `launch` started, without shutting the interpreter down.

    A thread of gloo that frees a tensor during the shutdown aborts the process, even after
    `destroy_process_group`: pytorch/pytorch#190489.
    """
    dist.barrier()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = launch(__name__, folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_on_two_processes(outcomes, check):
    for rank in range(2):
        outcome = (outcomes / f"{check}-{rank}").read_text()
        if outcome == "skipped":
            pytest.skip("a package is not installed")
        assert outcome == "passed", outcome


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for name in CHECKS:
        torch.manual_seed(0)
        try:
            globals()[name](dist.get_rank())
            outcome = "passed"
        except pytest.skip.Exception:
            outcome = "skipped"
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        Path(folder, f"{name}-{dist.get_rank()}").write_text(outcome)
    leave()


if __name__ == "__main__":
    main(sys.argv[1])
