"""AccordanceTracker against the definition over all stored gradients."""

import copy
import gc
import io
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from floodingx_ext import AccordanceTracker, accordance
from floodingx_ext._accordance import tracker as tracker_module
from floodingx_ext._utils import memory
from tests import reference
from tests.accordance.test_definition import FORMS, STYLES, restyled
from tests.reference import DTYPES, ROOT, assert_near, flatten, random_grads

SHAPES = [(3, 4, 2, 2), (37,), ()]
# Classes that are missing, late, reordered, alone in a batch, and many to a cell.
LABELS = [["a", "b"], ["b", "a"], ["b"], ["c", "a", "b"], ["a", "c"] * 5 + ["d"], ["c", "b"]]


def make_batches(labels=LABELS, shapes=SHAPES, dtype=torch.float32):
    grads = iter(random_grads(sum(map(len, labels)), shapes, dtype))
    return [([next(grads) for _ in batch], batch) for batch in labels]


def expected(batches):
    flat = flatten([gradient for grads, _ in batches for gradient in grads])
    labels = [label for _, batch in batches for label in batch]
    ids = [index for index, (_, batch) in enumerate(batches) for _ in batch]
    return reference.accordance(flat, labels, ids)


def tracked(batches, form=lambda grads: grads, **options):
    tracker = AccordanceTracker(**options)
    for grads, labels in batches:
        tracker.update(form(grads), labels)
    return tracker


def state_bytes(tracker):
    return sum(s.nbytes for row in tracker.state_dict()["sums"] for s in row if s is not None)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_epoch_accordance(backend, form):
    batches = make_batches()
    assert_near(tracked(batches, FORMS[form]).compute(), expected(batches))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_summed_in_float32(backend, dtype):
    batches = make_batches(shapes=[(9001,), (5,)], dtype=dtype)
    tracker = tracked(batches)
    assert_near(tracker.compute(), expected(batches))
    assert state_bytes(tracker) == 4 * 9006 * 4


@given(st.lists(st.sampled_from(["plain", *STYLES]), min_size=2, max_size=5), st.integers(0, 99))
def test_layouts_may_change_between_batches(backend, styles, seed):
    torch.manual_seed(seed)
    batches = make_batches([[0, 1], [1, 2, 0], [0], [2, 1]], [(3, 3), (2,)])
    for index, gradient in enumerate(gradient for grads, _ in batches for gradient in grads):
        gradient[0] = restyled(gradient[0], styles[index // 2 % len(styles)])
    assert_near(tracked(batches).compute(), expected(batches))


def test_a_steady_layout_is_read_in_place(kernel, monkeypatch):
    batches = make_batches([[0, 1]] * 3)
    for grads, _ in batches:
        for gradient in grads:
            gradient[0] = gradient[0].contiguous(memory_format=torch.channels_last)
    tracker = tracked(batches[:1])
    monkeypatch.setattr(tracker_module, "check", lambda _: pytest.fail("left the direct path"))
    for batch in batches[1:]:
        tracker.update(*batch)
    assert_near(tracker.compute(), expected(batches))


@pytest.mark.large
def test_2000_batches_take_the_memory_of_two(kernel):
    flat = torch.randn(4000, 300) + 0.7
    tracker = tracked((pair, [0, 1]) for pair in flat.split(2))
    stored = accordance(flat, [0, 1] * 2000, batches=torch.arange(4000) // 2)
    assert_near(tracker.compute(), stored.cpu())
    assert (tracker.batches, state_bytes(tracker)) == (2000, 2 * 300 * 4)


@pytest.mark.parametrize(("dtype", "peak"), [(torch.float32, 3e38), (torch.float64, 1e308)])
def test_huge_and_tiny_gradients(backend, dtype, peak):
    flat = torch.rand(4, 50, dtype=dtype)
    scaled = flat * torch.tensor([[peak], [1 / peak], [1], [peak]], dtype=dtype)
    value = tracked((pair, [0, 1]) for pair in scaled.split(2)).compute()
    assert_near(value, reference.accordance(flat, [0, 1, 0, 1], [0, 0, 1, 1]))


@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.parametrize("position", [0, 2, 4])
def test_a_batch_that_is_not_finite_is_skipped_and_counted(backend, poison, position):
    batches = make_batches()
    batches[position][0][-1][1][36] = poison
    tracker = tracked(batches)
    del batches[position]
    assert (tracker.batches, tracker.skipped) == (5, 1)
    assert_near(tracker.compute(), expected(batches))


def test_a_subset_of_the_parameters():
    batches = make_batches()
    subset = [([[g[2], g[1]] for g in grads], labels) for grads, labels in batches]
    for form in ("lists", "dicts in any key order", "stacked dict"):
        tracker = tracked(batches, FORMS[form], parameters=[2, 1])
        assert_near(tracker.compute(), expected(subset))
        assert state_bytes(tracker) == 4 * 38 * 4


def test_no_reference_to_the_gradients_is_kept():
    flat = torch.randn(2, 5)
    alive, tracker = weakref.ref(flat), tracked([(flat, [0, 1])])
    del flat
    gc.collect()
    assert alive() is None
    assert tracker.batches == 1


def test_reset_forgets_everything():
    tracker, batches = tracked(make_batches()), make_batches([[0, 1], [1, 0]], [(8,)])
    tracker.reset()
    for batch in batches:
        tracker.update(*batch)
    assert_near(tracker.compute(), expected(batches))


def test_sums_begun_in_inference_mode_can_go_on(backend):
    batches = make_batches()
    with torch.inference_mode():
        tracker = tracked(batches[:2])
    for batch in batches[2:]:
        tracker.update(*batch)
    assert_near(tracker.compute(), expected(batches))


@pytest.mark.parametrize("labels", [[], [[0, 1]], [[0], [0]]])
def test_no_pair_is_an_error(labels):
    with pytest.raises(ValueError, match="no pair to average over"):
        tracked(make_batches(labels)).compute()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: [g[0].flatten(), *g[1:]], r"grads\[0\]\[0\] has shape \(48,\), but earlier"),
        (lambda g: [g[0].flatten().to_sparse(), *g[1:]], r"has shape \(48,\), but earlier"),
        (lambda g: g[:2], "lacks the tracked parameter 2"),
        (lambda g: [*g, g[0]], "4 parameters, but earlier batches had 3"),
    ],
)
def test_a_refused_batch_leaves_the_state_whole(backend, change, message):
    batches = make_batches()
    tracker = tracked(batches)
    with pytest.raises(ValueError, match=message):
        tracker.update(list(map(change, batches[0][0])), ["a", "b"])
    assert_near(tracker.compute(), expected(batches))


def test_a_state_that_cannot_fit_is_refused_with_its_size():
    tracker = tracked([(torch.randn(2, 250_000), [0, 1])], max_bytes=2_500_000)
    with pytest.raises(MemoryError, match=r"3.0 MB for 3 classes .* max_bytes allows 2.5 MB"):
        tracker.update(torch.randn(2, 250_000), [0, 2])
    with pytest.raises(MemoryError, match=r"8,000.0 GB for 2 classes .* cpu has room for"):
        AccordanceTracker().update(torch.ones(1).expand(2, 10**12), [0, 1])


def v2(limit, used, stat=""):
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def v1(limit, used, stat=""):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


V2, V1 = "", "memory"
CACHED = "file 700\nshmem 200\nactive_file 100\ninactive_file 400\nslab_reclaimable 50"
CACHED_V1 = "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 400"
# The process's group, the controller's folder, the groups in it, and the free bytes.
CONTAINERS = {
    "mostly used": ("0::/", V2, {"": v2(1000, 900)}, 100),
    "over its limit": ("0::/", V2, {"": v2(1000, 1001)}, 0),
    "no limit": ("0::/", V2, {"": v2("max", 900)}, 2048),
    "a limit above the machine's": ("0::/", V2, {"": v2(9000, 900)}, 2048),
    "cached files": ("0::/", V2, {"": v2(1000, 900, CACHED)}, 650),
    "nested": ("0::/a/b", V2, {"a": v2(1000, 500), "a/b": v2(400, 300)}, 100),
    "a full parent": ("0::/a/b", V2, {"a": v2(1000, 950), "a/b": v2("max", 300)}, 50),
    "only a limit": ("0::/", V2, {"": {"memory.max": 1000}}, 1000),
    "v1": ("5:cpu:/c\n4:memory:/a\n0::/", V1, {"a": v1(1000, 900, CACHED_V1)}, 600),
    "v1 with no limit": ("4:memory:/", V1, {"": v1(2**63 - 4096, 900)}, 2048),
    "v1 in Docker": ("4:memory:/docker/1", V1, {"": v1(1000, 900)}, 100),
    "no groups": ("", V2, {}, 2048),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_container_has_room_for_its_limit_less_its_use(monkeypatch, tmp_path, container):
    group, kind, folders, free = CONTAINERS[container]
    files = {
        "proc/meminfo": "MemFree: 1 kB\nMemAvailable: 2 kB",
        "proc/self/cgroup": group,
    }
    for folder, contents in folders.items():
        files |= {f"sys/fs/cgroup/{kind}/{folder}/{name}": text for name, text in contents.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    with pytest.raises(MemoryError, match=f"cpu has room for {free:,} bytes"):
        AccordanceTracker().update(torch.randn(2, 300), [0, 1])


def test_the_state_survives_a_file(backend):
    batches = make_batches()
    first = tracked(batches[:3], parameters=[0, 1, 2])
    state, file = first.state_dict(), io.BytesIO()
    first.update(*batches[3])  # must not reach the state taken before
    torch.save(state, file)
    file.seek(0)
    resumed = AccordanceTracker()
    resumed.load_state_dict(torch.load(file, weights_only=True, map_location="cpu"))
    for batch in batches[3:]:
        resumed.update(*batch)
    assert torch.equal(resumed.compute(), tracked(batches).compute())


def test_a_stored_state_of_format_1_opens():
    # Two batches: a = (1, 0), b = (0, 1), then a = (1, 0), b = (-1, 0); and one skipped.
    tracker = AccordanceTracker()
    tracker.load_state_dict(torch.load(ROOT / "tests/stored/tracker-1.pt", weights_only=True))
    assert (tracker.compute(), tracker.batches, tracker.skipped) == (-0.5, 2, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(format=2), "format 2, but this release reads format 1"),
        (lambda state: state.pop("kind"), "not the state_dict of"),
        (lambda state: state.pop("counts"), "lacks 'counts'"),
        (lambda state: state["sums"].pop(), "do not match"),
        (lambda state: state["sums"][1].reverse(), "do not match"),
    ],
)
def test_a_foreign_or_damaged_state_is_refused(damage, message):
    state = tracked(make_batches()).state_dict()
    damage(state)
    with pytest.raises(ValueError, match=message):
        AccordanceTracker().load_state_dict(state)


def test_updates_from_several_threads_all_count():
    batches = [random_grads(2, [(70_000,)]) for _ in range(4)]
    serial, shared = AccordanceTracker(), copy.deepcopy(AccordanceTracker())
    for grads in batches * 50:
        serial.update(grads, [0, 1])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda grads: [shared.update(grads, [0, 1]) for _ in range(50)], batches))
    assert shared.batches == 200
    assert_near(shared.compute(), serial.compute())
