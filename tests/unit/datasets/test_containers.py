"""`share_dataset` and a dataset's lists and dicts."""

import copy
import pickle
import random
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

import bridge
from tests.support.common import MiB
from tests.support.observe import private_bytes
from tests.unit.datasets.support import Holder, annotations, dataset_bytes, in_worker, is_shared

Pair = namedtuple("Pair", "path label")


@dataclass(slots=True)
class Sample:
    name: str
    box: list


class Plain:
    def __init__(self, n):
        self.n = n
        self.small = np.full(4, n)

    def __eq__(self, other):
        return self.n == other.n and np.array_equal(self.small, other.small)


ITEMS = {
    "integers": lambda n: n * 1000,
    "huge integers": lambda n: n << 70,
    "floats": lambda n: n / 3,
    "mixed numbers": lambda n: [n + 999, n / 2, True, None][n % 4],
    "text": lambda n: f"images/{n}.jpg",
    "tuples": lambda n: Pair(Path(f"{n}.jpg"), date.fromordinal(n + 1)),
    "dataclasses": lambda n: Sample(str(n), [n, {n}]),
    "objects": Plain,
}


@pytest.mark.parametrize("name", ITEMS)
def test_a_list_gives_the_same_items(share, name):
    expected = [ITEMS[name](n) for n in range(6000 if name == "objects" else 40_000)]
    dataset = share(Holder(rows=copy.deepcopy(expected)))
    assert isinstance(dataset.rows, bridge.Records) and dataset.rows == expected
    assert list(map(type, dataset.rows[:4])) == list(map(type, expected[:4]))
    assert in_worker(dataset, "forkserver", "self.rows[-3:]") == [expected[-3:]]


@pytest.mark.parametrize("kind", [list, tuple])
def test_it_reads_as_the_sequence_did(share, kind):
    plain = kind(annotations())
    rows = share(copy.deepcopy(plain))
    reads = "x[np.int64(3)], x[torch.tensor(-1)], x[9:2:-2], x + x[:1], x[:1] + x, x * 2, len(x)"
    reads += ", x[5] in x, x.index(x[5]), list(reversed(x))"
    assert Holder(x=rows)[f"x = self.x; {reads}"] == Holder(x=plain)[f"x = self.x; {reads}"]
    with pytest.raises(IndexError, match=r"dataset\[4000\]: list index out of range"):
        rows[4000]


@pytest.mark.parametrize("kind", [dict, OrderedDict, lambda x: defaultdict(list, x)])
def test_it_reads_as_the_dict_did(share, kind, start_method):
    plain = kind({key: [key] for n in range(4000) for key in (n, str(n), (n, b"x"))})
    dataset = share(Holder(x=copy.deepcopy(plain)))
    reads = "x = self.x; x[np.int64(3)], x[3, b'x'], x.get('no', 1), 'no' in x, len(x), [*x][-2:]"
    reads += ", next(reversed(x)), [*x.items()][7], x | {1: 2}, x.setdefault(5), type(x.copy())"
    assert isinstance(dataset.x, bridge.RecordMap) and dataset.x == plain
    assert in_worker(dataset, start_method, reads) == [Holder(x=plain)[reads]]
    assert dataset.x.get_many([1, -1]) == [[1], None]


def test_a_defaultdict_goes_on_making_its_defaults(share, start_method):
    dataset = share(
        Holder(
            x=defaultdict(list, enumerate(annotations())),
            y={**dict.fromkeys(map(str, range(30_000)))},
        )
    )
    dataset.x["new"].append(1)
    code = "self.x['new'], self.x['newer'], len(self.x), [*self.x][-1]"
    assert in_worker(dataset, start_method, code) == [([1], [], 4002, "newer")]
    with pytest.raises(KeyError):
        dataset.y["new"]


@pytest.mark.parametrize(
    "write",
    [
        "x.rows[0] = 1",
        "del x.rows[:2]",
        "x.rows.append(1)",
        "x.rows += [1]",
        "x.rows.sort()",
        "x.rows.pop()",
        "random.shuffle(x.rows)",
        "x.inner.table[0] = 1",
        "x.inner.table.update(a=1)",
        "x.inner.table.setdefault('new', 1)",
        "del x.inner.table[0]",
    ],
)
def test_a_write_that_would_be_lost_raises_and_names_the_attribute(share, write):
    dataset = share(Holder(rows=annotations(), inner=Holder(table=dict(enumerate(annotations())))))
    path, name = ("rows", "rows") if "rows" in write else ("inner.table", "table")
    with pytest.raises(TypeError, match=rf"dataset\.{path}, .* exclude=\['{name}'\]"):
        exec(write, {"x": dataset, "random": random})


def test_so_it_does_in_a_worker(share, start_method):
    with pytest.raises(TypeError, match=r"cannot set an item of dataset\.cache"):
        in_worker(share(Holder(cache=[None] * 200_000)), start_method, "self.cache[0] = 1; 0")


def test_a_write_to_an_item_is_kept(share, start_method):
    dataset = share(Holder(rows=annotations(), samples=[Sample("", [n]) for n in range(9000)]))
    dataset.rows[0]["id"] = False  # which equals what it had
    dataset.rows[1]["new"] = dataset.rows[1].pop("name")
    dataset.samples[1].name = "set"
    late = dataset.rows[2]["box"]
    for _ in range(2):
        assert sum(1 for _ in dataset.rows) + sum(1 for _ in dataset.samples) == 13_000
        late[1] += 1
    del late
    code = (
        "r = self.rows; [*r]; repr(r[0]['id']), [*r[1]][-1], r[2]['box'][1], self.samples[1].name"
    )
    assert in_worker(dataset, start_method, code) == [("False", "new", 2.5, "set")]
    assert share(annotations())[2]["box"][1] == 0.5


def test_any_reads_and_writes_give_what_the_plain_containers_do(share):
    def build():
        rows, settings = annotations(), {"scale": [1]}
        groups = defaultdict(list)
        for row in rows:
            groups[row["image"]].append(row)
            row["extra"] = (settings if row["id"] % 3 else {"scale": [2]},)
        by_id = {row["id"]: row for row in rows}
        return Holder(rows=rows, by_id=by_id, groups=groups, twice=rows * 2, few=rows[:9])

    ours, plain, rng = share(build()), build(), random.Random(0)
    assert type(ours.few) is list and isinstance(ours.groups, bridge.RecordMap)
    ours.held, plain.held = [{"box": []}] * 5, [{"box": []}] * 5
    for step in range(3000):
        n = rng.randrange(rng.choice([9, 400]))
        places = [f"rows[{n}]", f"by_id[{n}]", f"groups[{n // 4}][{n % 4}]", f"twice[{n + 4000}]"]
        row = "self." + rng.choice([*places, f"few[{n % 9}]"])
        code = rng.choice(
            [
                f"{row}['box'].append({step}); 0",
                f"{row}['extra'][0]['scale'][0] = {step}; 0",
                f"self.groups[{n // 4}].reverse(); 0",
                f"self.held[{n % 5}] = {{'box': {row}['box']}}; 0",
                f"self.held[{n % 5}]['box'].append({step}); 0",
                *[f"repr({row})"] * 5,
            ]
        )
        assert ours[code] == plain[code], code
    everything = "self.twice[4000].update(a=1); repr([[*self.rows], {**self.groups}, self.held])"
    assert in_worker(ours, "forkserver", everything) == [plain[everything]]


def test_an_index_of_a_list_takes_little_room(share, attached):
    share(annotations(20_000))
    alone_bytes = dataset_bytes(attached)
    rows = annotations(20_000)
    share(Holder(rows=rows, by_id=dict(enumerate(rows))))
    assert dataset_bytes(attached) - alone_bytes < 50 * 20_000


def test_reading_it_all_leaves_no_copy(share):
    rows = share(annotations(100_000))
    before_bytes = private_bytes()
    assert sum(row["id"] for row in rows) == sum(range(100_000))
    assert private_bytes() - before_bytes < MiB


def test_arrays_in_items_are_shared_and_keep_writes(share, start_method):
    rows = [{"x": np.full(999, n), "t": torch.full((9,), n), "o": Plain(n)} for n in range(200)]
    dataset = share(Holder(rows=rows))
    dataset.rows[1]["x"] += 1
    dataset.rows[2]["t"].add_(1)
    dataset.rows[3]["o"].small[0] = 9
    code = "r = self.rows; [*r]; r[1]['x'][0], int(r[2]['t'][0]), r[3]['o'].small[0]"
    places = "[*map(is_shared, (self.rows[5]['x'], self.rows[5]['t']))]"
    assert in_worker(dataset, start_method, code, places) == [(2, 3, 9), [True, True]]


def test_so_is_a_change_to_their_form(share, start_method):
    rows = [{"x": np.zeros(999), "t": torch.zeros(2, 3)} for _ in range(999)]
    dataset = share(Holder(rows=rows))
    dataset.rows[1]["x"].flags.writeable = False
    dataset.rows[2]["t"].t_()
    dataset.rows[3]["t"].note = "kept"
    held = dataset.rows[4]["t"]
    others = [weakref.ref(row[key]) for row in dataset.rows for key in row]
    held.unsqueeze_(0)
    del held
    assert not dataset.rows[1]["x"].flags.writeable and dataset.rows[3]["t"].note == "kept"
    code = "r = self.rows; [*r]; [list(row['t'].shape) for row in r[2:6]]"
    assert in_worker(dataset, start_method, code) == [[[3, 2], [2, 3], [1, 2, 3], [2, 3]]]
    assert sum(other() is not None for other in others) < 300


def test_windows_of_one_array_are_not_stored_one_by_one(share, attached):
    series = np.arange(100_000.0)
    dataset = share(Holder(windows=[series[n : n + 5000] for n in range(0, 95_000, 50)]))
    assert dataset_bytes(attached) < 2 * series.nbytes and is_shared(dataset.windows[3])
    dataset.windows[0][50] = -1
    assert in_worker(dataset, "forkserver", "self.windows[1][0]") == [-1]


def test_a_few_large_lists_are_each_stored_by_themselves(share):
    by_class = share({label: [f"{label}/{n}" for n in range(2000)] for label in range(40)})
    assert type(by_class) is dict and isinstance(by_class[7], bridge.Records)


def test_small_containers_stay_as_they_are(share):
    dataset = share(Holder(classes=[f"class {n}" for n in range(1000)]))
    assert type(dataset.classes) is list


def test_attributes_can_be_left_out(share):
    rows = annotations()
    inner = Holder(cache=[None] * 200_000, x=np.ones(MiB), first=rows[:2], rows=rows)
    dataset = data.ConcatDataset([data.Subset(inner, [0])])
    share(dataset, exclude=["cache", "dataset.x", "first"])
    inner.cache[0] = inner.first[0]["id"] = "set"
    assert not is_shared(inner.x) and isinstance(inner.rows, bridge.Records)
    assert inner.rows[0]["id"] == "set"
    with pytest.raises(bridge.BadRequest, match="no attribute 'cahce'"):
        share(dataset, exclude="cahce")


def linked(count):
    rows = annotations(count)
    for row in rows:
        row["all"] = rows
    return rows


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: set(range(200_000)), "make it a dict"),
        (lambda: np.array([f"{n}" for n in range(200_000)], object), "make it a list"),
        (lambda: [bytearray(99) for _ in range(50_000)], "in place of each bytearray"),
        (lambda: {n / 2: n for n in range(99_999)}, "keys that are strings"),
        (lambda: linked(20_000), "referring to one another"),
    ],
)
def test_what_cannot_be_shared_is_named_and_left(share, make, advice):
    dataset = Holder(odd=make(), rows=annotations())
    odd = dataset.odd
    with pytest.warns(bridge.FallbackWarning, match=rf"dataset\.odd takes .*{advice}"):
        share(dataset)
    assert dataset.odd is odd and isinstance(dataset.rows, bridge.Records)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_or_a_saved_dataset_is_plain_and_whole(share, duplicate):
    rows = annotations()
    dataset = share(Holder(rows=rows, by_id=defaultdict(list, enumerate(rows))))
    dataset.rows[1]["id"] = "set"
    twin = duplicate(dataset)
    assert (type(twin.rows), twin.by_id.default_factory) == (list, list)
    assert twin.rows == dataset.rows and twin.by_id[1] is twin.rows[1] is not dataset.rows[1]


def test_its_collections_can_be_put(share, attached):
    dataset = share(Holder(rows=annotations(), by_id=dict(enumerate(annotations()))))
    got = attached.get(attached.put(vars(dataset)))
    assert got["rows"] == annotations() and got["by_id"][9] == annotations()[9]


class Stream(data.IterableDataset):
    def __init__(self):
        self.rows = annotations()

    def __iter__(self):
        worker = data.get_worker_info()
        return (row["id"] for row in self.rows[worker.id :: worker.num_workers])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_pytorchs_own_datasets_give_the_same_batches(share, start_method):
    def build():
        tensors = data.TensorDataset(torch.arange(60_000.0))
        lists = [(torch.tensor(float(n)),) for n in range(9000)]
        subset = data.Subset(data.ConcatDataset([tensors, lists]), list(range(68_999, 0, -2)))
        return subset, data.ChainDataset([Stream(), Stream()])

    def batches(dataset):
        options = {"num_workers": 2, "multiprocessing_context": start_method}
        return [np.array(batch).tolist() for batch in data.DataLoader(dataset, 5000, **options)]

    subset, chain = map(share, build())
    assert isinstance(subset.indices, bridge.Records)
    assert isinstance(subset.dataset.datasets[1], bridge.Records)
    assert isinstance(chain.datasets[1].rows, bridge.Records)
    start_method, ours = "fork", [batches(subset), batches(chain)]
    assert ours == list(map(batches, build()))
