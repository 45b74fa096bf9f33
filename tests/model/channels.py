"""A channel's steps, as `session/channels.cpp` and `store/channel_admin.cpp` take them.

The ring has two cells. An item is known by its slot, and its bytes are `table.py`'s concern.
"""

from tests.model.explorer import FENCE, cas, load, store, update

OPEN, CLOSED, END = "open", "closed", "end"
WAITING, DIED = ("waiting",), ("died",)
RETRY = "retry"  # the step starts over
CELLS = 2


class ChannelOps:
    def __init__(self, name, groups, depth, drops, without):
        self.name, self.without = name, without
        self.groups, self.depth, self.drops = groups, depth, drops

    def fence(self, which):
        if self.without != which:
            yield FENCE

    def notify(self):
        yield from self.fence("the fence before notifying")
        if (yield load("event count")) == "listening":
            yield update("event count", lambda _: "notified")

    def queued(self, number):
        cell_number, slot = yield load(("cell", number % CELLS))
        if (cell_number, slot) == (
            number + CELLS,
            END,
        ) and self.without != "the cell under the end":
            cell_number, slot = yield load("under end")
        if cell_number != number or slot == END or (yield load(("slot", slot))) != OPEN:
            return None
        return slot if (yield load(("place", slot))) == number else None

    def close(self, slot):
        if slot:
            yield cas(("slot", slot), OPEN, CLOSED)

    def awaits(self, number):
        for group in self.groups:
            if (yield load(("cursor", group))) <= number:
                return True
        return False

    def retire(self, number):
        yield from self.fence("the fence before retiring")
        if not (yield from self.awaits(number)):
            yield from self.close((yield from self.queued(number)))

    def advance(self, group, cursor):
        if self.without == "the compare-and-swap of a cursor":
            yield update(("cursor", group), lambda _: cursor + 1)
            return True
        return (yield cas(("cursor", group), cursor, cursor + 1)) == cursor

    def pass_over(self, group, cursor):
        if (yield from self.advance(group, cursor)):
            yield from self.retire(cursor)

    def tail(self):
        number = yield load("head")
        found = yield load(("cell", number % CELLS))
        if found[0] == number and found[1] != END:
            if self.without != "moving the head for another":
                yield cas("head", number, number + 1)
            return RETRY
        return (number, found) if (yield load("head")) == number else RETRY

    def is_full(self, number):
        for group in self.groups:
            if (cursor := (yield load(("cursor", group)))) <= number - self.depth:
                if not self.drops and (yield from self.queued(cursor)):
                    return True
                yield from self.pass_over(group, cursor)
                return RETRY  # the real one reads only the cursor again
        return False

    def send(self, slot):
        if (tail := (yield from self.tail())) == RETRY:
            return RETRY
        number, found = tail
        if found[0] == number:
            return "finished"
        if full := (yield from self.is_full(number)):
            return RETRY if full == RETRY else "full"
        if number > CELLS:
            yield from self.retire(number - CELLS)
        yield update(("place", slot), lambda _: number)
        if self.without == "the compare-and-swap of a cell":
            yield update(("cell", number % CELLS), lambda _: (number, slot))
        elif (yield cas(("cell", number % CELLS), found, (number, slot))) != found:
            return RETRY
        yield cas("head", number, number + 1)
        yield from self.notify()
        return "sent"

    def finish(self):
        if (tail := (yield from self.tail())) == RETRY:
            return RETRY
        number, found = tail
        yield store("under end", found)
        done = (yield cas(("cell", number % CELLS), found, (number, END))) == found
        return "finished" if done else RETRY

    def receive(self, group, serves=False):
        """Peeks and claims. Gives the item's slot, or why there is none."""
        cursor = yield load(("cursor", group))
        head = yield load("head")
        cell = yield load(("cell", cursor % CELLS))
        if cell[0] != cursor and head <= cursor:
            return "empty"
        if cell == (cursor, END):
            return "finished"
        if not (slot := (yield from self.queued(cursor))):
            yield from self.pass_over(group, cursor)
            return RETRY
        if serves and self.without != "the compare-and-swap of a call":
            if (yield cas("call", WAITING, ("claimed", self.name))) != WAITING:
                yield from self.pass_over(group, cursor)
                return RETRY
            yield from self.advance(group, cursor)
        elif not (yield from self.advance(group, cursor)):
            return RETRY
        yield update(("got", self.name), lambda got: (*got, (group, slot)), relaxed=True)
        yield from self.retire(cursor)
        return slot

    def await_item(self, group):
        """True if it goes to sleep."""
        yield update("event count", lambda _: "listening")
        yield from self.fence("the fence after listening")
        if self.without == "the look after listening":
            return True
        cursor = yield load(("cursor", group))
        return (yield load(("cell", cursor % CELLS)))[0] != cursor

    def await_room(self):
        """True if it goes to sleep."""
        yield update("event count", lambda _: "listening")
        yield from self.fence("the fence after listening")
        cursor = yield load(("cursor", "group"))
        return self.without == "the look at the oldest item" or (yield from self.queued(cursor))

    def withdraw(self, slot):
        """Closes an item that is still queued."""
        yield from self.close(slot)
        if self.without != "the notification after a withdrawal":
            yield from self.notify()

    def answer(self, slot):
        yield store(("place", slot), "call")
        mine = ("claimed", self.name)
        if (yield cas("call", mine, ("replied", slot))) != mine:
            yield from self.close(slot)

    def hang_up(self, request):
        call = yield update("call", lambda _: None)
        yield from self.close(request)
        if call[0] == "replied":
            yield from self.close(call[1])

    def after_death(self, name, producers):
        """The worker's repair. `producers` says whose each slot is."""
        if self.without == "the repair after a death":
            return
        if name == "caller":
            yield update("call", lambda _: None)  # its area is wiped
        yield cas("call", ("claimed", name), DIED)
        yield from self.notify()
        yield FENCE
        for slot, producer in producers.items():
            if not (yield from self.is_wanted(slot, producer != name, producer == "caller")):
                yield from self.close(slot)

    def is_wanted(self, slot, producer_lives, is_request):
        if (place := (yield load(("place", slot)))) == "call":
            call = (yield load("call")) or ("none",)
            return producer_lives if call[0] == "claimed" else call[0] == "replied"
        if place is None or (yield from self.queued(place)) != slot:
            return producer_lives
        return (producer_lives or not is_request) and (yield from self.awaits(place))
