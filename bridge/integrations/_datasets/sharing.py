"""`share_dataset`: stores what a dataset holds, and puts the stored forms in its place."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from bridge._native import survey
from bridge.client.builds.private import give_back
from bridge.client.lowlevel import LowLevel
from bridge.codecs.copies.footprint import CopiedPart
from bridge.errors import BadRequest, CapacityExceeded, TooLarge, UnsupportedType
from bridge.integrations._datasets import aliases, arrays, sending
from bridge.integrations._datasets.arrays import OwnMemory, Run
from bridge.integrations._datasets.finding import Findings
from bridge.integrations._datasets.frames import Dismantled
from bridge.integrations._datasets.items import Encoded, Items
from bridge.integrations._datasets.parts import KINDS, parts_of, set_part, tuple_like
from bridge.integrations._datasets.storing import Storing
from bridge.integrations._pickling import client_at

Dataset = TypeVar("Dataset")

_NOT_STORED = (CapacityExceeded, TooLarge, UnsupportedType)


def share_dataset(
    dataset: Dataset, *, exclude: str | Iterable[str] = (), endpoint: str | None = None
) -> Dataset:
    """Move a dataset's data into shared memory, where all processes use one copy of it.

    It changes the dataset in place, at any depth. Large arrays, tensors and frames keep their
    types. Large lists and dicts become `Records` and `RecordMap`, whose items may still be changed.
    Equal data is stored once, whichever process or job shares it.

    Args:
        dataset: Any dataset, or a list, an array or a frame that serves as one.
        exclude: Attributes to leave as they are, such as "cache" or "coco.anns".
        endpoint: The Bridge worker to use. By default it is the one that `bridge.connect()` finds.

    Returns:
        The same dataset, or its shared form if it is itself a list, an array or a frame.

    Raises:
        BadRequest: The dataset has no attribute that `exclude` names.
        ZeroCopyUnavailable: A part has to stay private, and the settings forbid fallbacks.
    """
    names = [exclude] if isinstance(exclude, str) else list(exclude)
    if not all(isinstance(name, str) for name in names):
        raise BadRequest(f"exclude: expected the names of attributes, got {names!r:.80}")
    client = client_at(endpoint)
    if reason := LowLevel(client).fallback_reason():
        LowLevel(client).fall_back(reason)
        return dataset
    sending.install()
    sharing = _Sharing(Findings(dataset, names), client.endpoint)
    del dataset
    shared: Dataset = sharing.run()
    left_private = sharing.findings.left_private
    size_bytes = sharing.size_bytes
    originals = [sharing]
    del sharing
    give_back(originals, size_bytes)
    for part in left_private:
        LowLevel(client).keep_private(part)
    return shared


class _Sharing:
    def __init__(self, findings: Findings, endpoint: str) -> None:
        self.findings = findings
        self.size_bytes = 0  # of the originals
        self._endpoint = endpoint
        self._memory = OwnMemory()
        self._replacements: dict[int, Any] = {}  # by the id of each original
        # Whatever overlaps one of these has to stay too.
        self._staying: list[Any] = survey(findings.excluded, KINDS).arrays

    def run(self) -> Any:
        stored = self._store_containers()
        dismantled = [Dismantled(frame) for frame in self.findings.frames]
        self._store_arrays(dismantled)
        for own in dismantled:
            self._replacements[id(own.frame)] = own.rebuilt(self._replacements)
        self._replace_originals()
        for items in stored:
            items.open()
        return self.findings.root[0]

    def _store_containers(self) -> list[Items]:
        """It stores all of them or none, since they may have items in common."""
        findings = self.findings
        plans = aliases.plan(findings, self._memory)
        storing = Storing(self._endpoint)
        size_bytes = sum(container.survey.size_bytes for container in findings.containers)
        collections = {}
        for container in findings.containers:
            key = id(container.original)
            try:
                collections[key] = storing.collection(container, plans[key])
            except _NOT_STORED as error:
                self._leave(container.path, size_bytes, error)
                self._staying += [x for own in findings.containers for x in own.survey.arrays]
                return []
        self._replacements |= collections
        self.size_bytes += size_bytes
        for container in findings.containers:
            self.size_bytes += sum(x.nbytes for x in container.survey.arrays if arrays.span_of(x))
        for plan, items in storing.items.items():
            if isinstance(items, Encoded) and items.common:
                findings.add_common(items.common, plan.path)
        return list(storing.items.values())

    def _store_arrays(self, dismantled: list[Dismantled]) -> None:
        """Frames may overlap only because pandas puts off copying, so their arrays go singly."""
        paths = self.findings.paths
        together = [*self.findings.arrays, *self._staying]
        runs = []
        for own in dismantled:
            for part in own.parts:
                paths.setdefault(id(part), paths[id(own.frame)])
                if type(part) is np.ndarray:
                    runs += arrays.runs_of([part], self._memory)
                else:
                    together.append(part)
        runs += arrays.runs_of(together, self._memory)
        staying = set(map(id, self._staying))
        for run in runs:
            if run.size_bytes >= arrays.LEAST_BYTES and staying.isdisjoint(map(id, run.arrays)):
                self._store_run(run)

    def _store_run(self, run: Run) -> None:
        try:
            self._replacements |= arrays.share(run, self._endpoint)
            self.size_bytes += run.size_bytes
        except _NOT_STORED as error:
            self._leave(self.findings.paths[id(run.arrays[0])], run.size_bytes, error)

    def _leave(self, path: str, size_bytes: int, error: Exception) -> None:
        self.findings.left_private.append(CopiedPart(path, size_bytes, str(error)))

    def _replace_originals(self) -> None:
        tuples = {id(owner) for owner in self.findings.owners if isinstance(owner, tuple)}

        def replacement_of(x: Any) -> Any:
            if id(x) in tuples:
                tuples.remove(id(x))
                items = list(map(replacement_of, x))
                if any(new is not old for new, old in zip(items, x, strict=True)):
                    self._replacements[id(x)] = tuple_like(x, items)
            return self._replacements.get(id(x), x)

        for owner in self.findings.owners:
            if isinstance(owner, tuple):
                continue
            for step, part in parts_of(owner):
                if (replacement := replacement_of(part)) is not part:
                    set_part(owner, step, replacement)
