"""FBGEMM's counter of prefetches, which is no more than a number here."""


class Counter:
    """A count with the methods of FBGEMM's `AtomicCounter`."""

    def __init__(self) -> None:
        self.count = 0

    def get(self) -> int:
        return self.count

    def set(self, count: int) -> None:
        self.count = count

    def reset(self) -> None:
        self.count = 0

    def increment(self) -> int:
        self.count += 1
        return self.count - 1

    def decrement(self) -> int:
        self.count -= 1
        return self.count + 1
