import math

import pytest
import torch

import mlic_fast as mf
from mlic_fast._sparse import make_csr, to_csr
from mlic_fast.graph import SEGMENT
from mlic_fast.reference.reweight_adjacency import SCHEMES
from tests.ops.common import wide

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = {"dense": lambda x: x, "csr": to_csr}


def make_counts(labels, images=60):
    """Counts with a label in nearly every image, and one in none."""
    rates = torch.rand(labels) ** 3 * 0.5
    rates[0], rates[-1] = 0.9, 0 if labels > 1 else 0.9
    return mf.reference.cooccurrence(torch.rand(images, labels) < rates).to_dense()


def check(counts, **options):
    got = mf.ops.reweight_adjacency(counts, **options)
    want = mf.reference.reweight_adjacency(counts, **options)
    torch.testing.assert_close(got._tensors(), want._tensors(), rtol=3e-7, atol=0)
    return got


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("labels", [21, *(pytest.param(n, marks=wide) for n in (1, 2, 80, 301))])
def test_schemes(backend, layout, scheme, labels):
    check(LAYOUTS[layout](backend(make_counts(labels))), scheme=scheme)


@wide
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("tau", "p"), [(0, 0.5), (1, 0.2), (0.3, 0), (0.3, 1), (0.3, 1e-60)])
def test_ends_of_the_ranges(backend, scheme, tau, p):
    check(backend(make_counts(19)), tau=tau, p=p, scheme=scheme)


@wide
@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_rows(backend, layout):
    graph = check(LAYOUTS[layout](backend(make_counts(2 * SEGMENT + 40, 300))), tau=0.01)
    assert len(graph.rows.segments) and len(graph.columns.segments)


@wide
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["int32", "int16", "uint8", "float32", "float64", "float16"])
def test_count_dtypes(backend, layout, dtype):
    check(LAYOUTS[layout](backend(make_counts(37).to(getattr(torch, dtype)))))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize("tau", [0.4, *(pytest.param(t, marks=wide) for t in (0.1, 1 / 3, 0.7))])
def test_the_threshold_is_compared_in_float64(backend, dtype, tau):
    size = torch.arange(1, 41)
    counts = torch.minimum(size[None, :], size[:, None])  # every ratio j / i
    assert check(backend(counts.to(dtype)), tau=tau, scheme="binary").num_edges > 40


def test_counts_past_32_bits(backend):
    counts = torch.tensor([[5, 2, 2], [2, 5, 1], [2, 1, 5]]) * 10**12
    counts[0, 2] -= 1
    graph = check(backend(counts), scheme="paper")
    assert (graph.to_dense()[0] > 0).tolist() == [True, True, False]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("labels", [0, 3])
def test_nothing_counted(backend, layout, labels):
    check(LAYOUTS[layout](backend(torch.zeros(labels, labels, dtype=torch.int64))))


@wide
def test_other_layouts(backend):
    counts = backend(make_counts(12))
    twice = counts.to_sparse()
    uncoalesced = torch.sparse_coo_tensor(twice.indices().repeat(1, 2), twice.values().repeat(2))
    for form in (counts.T, counts.repeat(1, 2)[:, 12:], counts.to_sparse_csc(), uncoalesced):
        check(form)
    parts = torch.tensor([0, 2, 4]), torch.tensor([1, 0, 1, 0]), torch.tensor([2, 4, 9, 2])
    check(backend(make_csr(*parts, (2, 2))))  # columns out of order


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((3, 17), -1, "not negative"),
        ((17, 2), math.nan, "finite"),
        ((4, 4), math.inf, "finite"),
        ((0, 0), 0, "diagonal"),
    ],
)
def test_bad_counts(backend, layout, place, value, message):
    counts = make_counts(19).to(torch.tensor(value).dtype)
    counts[place] = value
    with pytest.raises(ValueError, match=message):
        mf.ops.reweight_adjacency(LAYOUTS[layout](backend(counts)))


MALFORMED = pytest.mark.parametrize(
    ("ptr", "index"),
    [
        ([0, 1, 2], [0, 7]),
        ([0, 1, 2], [0, 2**32 + 1]),
        ([0, -(2**63), 2], [0, 1]),
        ([0, 1, 2], [-1, 0]),
        ([0, 9, 2], [0, 1]),
        ([0], [0, 1]),
        ([1, 1, 2], [0, 1]),
        ([0, -1, 2], [0, 1]),
        ([0, 1, 1], [0, 1]),
        ([0, 1, 3], [0, 1, 1]),
    ],
)


@MALFORMED
def test_malformed_counts_are_refused(backend, ptr, index):
    parts = torch.tensor(ptr), torch.tensor(index), torch.ones(2)
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        mf.ops.reweight_adjacency(make_csr(*map(backend, parts), (2, 2)))


@MALFORMED
def test_malformed_targets_are_refused(backend, ptr, index):
    parts = torch.tensor(ptr), torch.tensor(index), torch.ones(2)
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        mf.ops.cooccurrence(make_csr(*map(backend, parts), (2, 2)))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"counts": torch.zeros(2, 3)}, "counts"),
        ({"tau": 1.5}, "tau"),
        ({"p": -0.1}, "p must"),
        ({"scheme": "gcn"}, "scheme"),
    ],
)
def test_bad_arguments(change, name):
    with pytest.raises(ValueError, match=name):
        mf.ops.reweight_adjacency(**{"counts": torch.eye(2)} | change)


def test_the_registered_op(backend):
    counts = backend(make_counts(9))
    arguments = (counts, 0.4, 0.2, "reweighted", backend.name)
    op = torch.ops.mlic_fast.reweight_adjacency.default
    torch.testing.assert_close(op(*arguments), check(counts)._tensors())
    torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("form", ["to_dense", "to_sparse", "to_sparse_csr", "to_sparse_csc"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_cooccurrence(form, dtype):
    targets = torch.tensor([[1, 1, 0, 0], [1, mf.UNKNOWN, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]])
    counts = mf.ops.cooccurrence(getattr(targets.to(dtype), form)())
    assert (counts.layout, counts.dtype) == (torch.sparse_csr, torch.int64)
    assert counts.to_dense().tolist() == [[3, 2, 1, 0], [2, 2, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("shape", [(700, 33), (0, 4), (4, 0)])
def test_cooccurrence_equals_the_dense_product(shape):
    targets = torch.rand(shape) < 0.6
    got, want = mf.ops.cooccurrence(targets), mf.reference.cooccurrence(targets)
    assert torch.equal(got.to_dense(), want.to_dense())


@pytest.mark.parametrize("value", [0.5, -1, 2, math.nan])
def test_cooccurrence_refuses_other_values(value):
    with pytest.raises(ValueError, match="targets must be 0, 1 or UNKNOWN"):
        mf.ops.cooccurrence(torch.tensor([[1.0, value]]))
