"""Loaders that accelerate has prepared give each row once. One process plays every rank."""

import itertools

import pytest
import torch
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch.utils.data import DataLoader, IterableDataset

from gradcoord.torch._trainers.repeats import drop_repeats, gather_uneven, real_part


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def read(data, ranks, split, skip=0, **options):
    """Returns each rank's parts, and the batches that accelerate would have given it."""
    results = []
    for rank in range(ranks):
        source = DataLoader(data, 2 * ranks if split else 2, **options)
        loader = prepare_data_loader(source, None, ranks, rank, split)
        stock = list(loader)[skip:]
        drop_repeats(loader)
        drop_repeats(loader)
        loader = skip_first_batches(loader, skip) if skip else loader
        results.append(([real_part(loader, batch) for batch in loader], stock))
    return results


def check(results, rows):
    for parts, stock in results:
        assert len(parts) == len(stock)
        for part, batch in zip(parts, stock, strict=True):
            assert len(part.batch) > 0
            assert not part.counts or torch.equal(part.batch, batch[: len(part.batch)])
    seen = []
    for parts in zip(*(parts for parts, _ in results), strict=True):
        seen += [row for part in parts if part.counts for row in part.batch.tolist()]
        (is_uneven,) = {part.is_uneven for part in parts}
        assert is_uneven or len({len(part.batch) for part in parts}) == 1
    assert seen == list(rows)


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("split", [False, True])
def test_each_row_counts_once_and_stays_on_its_rank(kind, split):
    for ranks, size in itertools.product((2, 3), range(1, 14)):
        check(read(kind(range(size)), ranks, split), range(size))


@pytest.mark.parametrize("kind", [list, Stream])
def test_in_a_worker_process_and_after_a_resume(kind):
    check(read(kind(range(9)), 2, False, num_workers=1), range(9))
    check(read(kind(range(9)), 2, False, skip=1), range(4, 9))


@pytest.mark.parametrize("kind", [list, Stream])
def test_drop_last_still_drops(kind):
    check(read(kind(range(11)), 2, False, drop_last=True), range(8))


def test_an_uneven_gather_leaves_out_its_padding():
    def gather(tensor):  # The other rank has three rows.
        other = torch.tensor(3) if tensor.dim() == 0 else torch.tensor([7, 8, 9])
        return torch.stack([tensor, other]).flatten()

    assert gather_uneven(gather, {"a": torch.tensor([5])})["a"].tolist() == [5, 7, 8, 9]
