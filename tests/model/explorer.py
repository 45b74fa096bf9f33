"""Runs small programs in every order that a weak memory allows, with a kill at every step.

A program is a generator that yields the steps below and is sent their results. Memory is the
view-based form of C++'s: each location keeps all its writes, each process has a view of how far it
has seen each location, and a load may return any write from there on. Only release and acquire
pass views along, and only a full fence orders a store before a later load.

That allows every reordering that ARM does but one: a relaxed load overtaken by a later relaxed
store. The table has a fence or a release between any two such. The real code's sequentially
consistent operations count as mere acquires and releases here, so it is the stronger of the two.
"""

from functools import cache
from typing import NamedTuple


def load(at, relaxed=False):
    return "load", at, relaxed


def store(at, value, relaxed=False):
    return "store", at, value, relaxed


def update(at, function, relaxed=False):
    """An atomic read-modify-write. Gives the old value."""
    return "update", at, function, relaxed


def cas(at, expected, value):
    """Compare and swap. Gives the value that it found."""
    return "cas", at, expected, value


def read(at):
    """Not atomic: a race with `write` is a violation."""
    return "read", at


def write(at, value):
    return "write", at, value


def choose(*options):
    return "choose", options


FENCE, RELEASE_FENCE = ("fence",), ("release_fence",)


class Again(NamedTuple):
    """Returned by a program that starts over, with this as all that it remembers."""

    state: object


class Violation(Exception):
    pass


class _Point:
    """A place in a program. Generators cannot be copied, so each is reached once by replay."""

    def __init__(self, program, state, answers, starts):
        self.program, self.state, self.answers, self.starts = program, state, answers, starts
        self.following = {}
        self.step = self.result = None
        run = program() if state is None else program(state)
        try:
            for answer in (None, *answers):
                self.step = run.send(answer)
        except StopIteration as end:
            self.step, self.result = None, end.value

    def after(self, answer):
        if answer not in self.following:
            point = _Point(self.program, self.state, (*self.answers, answer), self.starts)
            if point.step is None:  # equal ends are one point
                key = type(point.result), point.result
                if key not in self.starts and isinstance(point.result, Again):
                    point = _Point(self.program, point.result.state, (), self.starts)
                point = self.starts.setdefault(key, point)
            self.following[answer] = point
        return self.following[answer]


@cache
def _join(a, b):
    return tuple(map(max, a, b))


def _with(items, index, value):
    return (*items[:index], value, *items[index + 1 :])


class Explorer:
    """`clients` may be killed, one in each run, which sets `("dead", name)` as a closing socket
    would. `worker(state)` runs beside them for ever. Once they have all ended, and all is visible,
    `audit(state, results)` runs in its place, alone.

    With a `successor`, the worker may also die once, at any step. It then starts again from that
    state, and so remembers only what is in memory.
    """

    def __init__(self, memory, plain, clients, worker, worker_state, audit, successor=None):
        self._names = ["worker", *clients]
        memory = memory | {("dead", name): False for name in clients}
        memory |= {(at, name): None for at in plain for name in self._names}  # marks of its reads
        self._places = {at: index for index, at in enumerate(memory)}
        self._audit = audit
        self._nothing = nothing = (0,) * len(memory)
        points = [_Point(worker, worker_state, (), {})]
        points += [_Point(program, None, (), {}) for program in clients.values()]
        self._successor = successor and _Point(worker, successor, (), {})
        # A process is its point and its views: seen, acquired by its next fence, and released.
        processes = tuple((point, nothing, nothing, nothing) for point in points)
        self._first = tuple(((value, nothing),) for value in memory.values()), nothing, processes

    def run(self):
        """Gives the clients' results in each way that it can end. A killed one's is "killed"."""
        came_from, stack, endings, audited = {self._first: None}, [self._first], set(), set()
        while stack:
            state = stack.pop()
            memory, _, (worker, *clients) = state
            try:
                if not any(point and point.step for point, *_ in clients) and not worker[0].answers:
                    results = tuple(point.result if point else "killed" for point, *_ in clients)
                    endings.add(results)
                    values = tuple(writes[-1][0] for writes in memory)
                    if (end := (worker[0].state, results, values)) not in audited:
                        audited.add(end)
                        self._finish(*end)
                    continue
                for move, following in self._moves(state):
                    if following not in came_from:
                        came_from[following] = state, move
                        stack.append(following)
            except AssertionError as error:
                raise Violation(f"{error}, after:\n{self._story(came_from, state)}") from None
        self.states = len(came_from)
        return endings

    def _story(self, came_from, state):
        lines = []
        while came_from[state]:
            state, (number, step, answer) = came_from[state]
            lines.append(f"  {self._names[number]}: {step} -> {answer}")
        return "\n".join(reversed(lines))

    def _finish(self, worker_state, results, values):
        memory, nothing = tuple(((value, self._nothing),) for value in values), self._nothing
        run, answer, views = self._audit(worker_state, results), None, (nothing,) * 3
        while True:
            try:
                step = run.send(answer)
            except StopIteration:
                return
            answer, memory, _, views = next(self._outcomes(0, step, memory, nothing, *views))

    def _moves(self, state):
        memory, fenced, processes = state
        may_kill = all(point for point, *_ in processes)
        worker, *views = processes[0]
        if self._successor and worker.starts is not self._successor.starts:
            # The supervisor's wait and fork let the successor see all that the worker saw.
            restarted = _with(processes, 0, (self._successor, *views))
            yield (0, "is restarted", None), (memory, fenced, restarted)
        for number, (point, *views) in enumerate(processes):
            if not point or not point.step:
                continue
            for answer, *shared, own in self._outcomes(number, point.step, memory, fenced, *views):
                following = point.after(answer)
                process = (following, *own) if following.step else (following,)
                yield (number, point.step, answer), (*shared, _with(processes, number, process))
            if number and may_kill:
                step = store(("dead", self._names[number]), True)
                ((_, *shared, _),) = self._outcomes(number, step, memory, fenced, *views)
                yield (number, "is killed", None), (*shared, _with(processes, number, (None,)))

    def _outcomes(self, number, step, memory, fenced, seen, pending, released):
        """Each answer that the step can have, with the memory, fences and views that follow."""
        kind, *arguments = step
        if kind == "choose":
            for option in arguments[0]:
                yield option, memory, fenced, (seen, pending, released)
            return
        if kind == "release_fence":
            yield None, memory, fenced, (seen, pending, seen)
            return
        if kind == "fence":
            every = _join(_join(seen, pending), fenced)
            yield None, memory, every, (every, self._nothing, every)
            return
        at = arguments[0]
        place = self._places[at]
        writes = memory[place]
        last = len(writes) - 1

        def observing(time, relaxed):
            view = _with(seen, place, time)
            if relaxed:
                return view, _join(pending, writes[time][1]), released
            return _join(view, writes[time][1]), pending, released

        def adding(place, value, views, relaxed, inherited=self._nothing):
            view = _with(views[0], place, len(memory[place]))
            carried = _join(released if relaxed else view, inherited)
            return (
                _with(memory, place, (*memory[place], (value, carried))),
                fenced,
                (view, *views[1:]),
            )

        if kind in ("load", "cas"):
            for time in range(seen[place], last + 1):
                if kind == "load" or writes[time][0] != arguments[1]:
                    yield (
                        writes[time][0],
                        memory,
                        fenced,
                        observing(time, kind == "load" and step[2]),
                    )
        if kind == "update" or (kind == "cas" and writes[last][0] == arguments[1]):
            old, relaxed = writes[last][0], kind == "update" and step[3]
            value = arguments[1](old) if kind == "update" else arguments[2]
            yield old, *adding(place, value, observing(last, relaxed), relaxed, writes[last][1])
        if kind in ("store", "read", "write"):
            # For a store too, since that is what lets every write go at the end of its location.
            assert seen[place] == last, f"a {kind} of {at} races with a write"
            views = seen, pending, released
            if kind == "read":
                mark = self._places[at, self._names[number]]
                yield writes[last][0], *adding(mark, None, views, True)
                return
            for name in self._names if kind == "write" else ():
                mark = self._places[at, name]
                assert seen[mark] == len(memory[mark]) - 1, f"a write of {at} races with a read"
            yield None, *adding(place, arguments[1], views, kind == "write" or step[3])
