"""FBGEMM's counter of prefetches, which is no more than a number here."""


class Counter:
    """A count with the methods of FBGEMM's `AtomicCounter`."""

    def __init__(self) -> None:
        self.count = 0

    def get(self) -> int:
        """Gives the count."""
        return self.count

    def set(self, count: int) -> None:
        """Sets the count."""
        self.count = count

    def reset(self) -> None:
        """Sets the count to 0."""
        self.count = 0

    def increment(self) -> int:
        """Adds 1, and gives the count as it was."""
        self.count += 1
        return self.count - 1

    def decrement(self) -> int:
        """Subtracts 1, and gives the count as it was."""
        self.count -= 1
        return self.count + 1
