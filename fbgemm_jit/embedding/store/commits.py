"""Keeps all the files of a module at one whole step, however its process ends.

An update saves each row in its file's journal before it changes it. Then every file prepares the
new step, and only then does any publish it. So if one has published, the others can follow, and
otherwise their journals take them back.
"""

import collections
import secrets
from collections.abc import Collection, Sequence

from fbgemm_jit.embedding.store.journaled_file import JournaledFile
from fbgemm_jit.embedding.store.progress import Progress
from fbgemm_jit.errors import InputError

_NUMBERS = 2**62
_ACCEPT = "pass accept_torn_files=True to go on with what is there"


class Committer:
    """Moves all the files of a module to a new step together."""

    def __init__(self, files: Collection[JournaledFile]) -> None:
        # Marks follow from it. Ranks that train alike share it, so one checkpoint fits them all.
        self.seed = _new_number()
        self._next_commit, self._places = _new_number(), {file: i for i, file in enumerate(files)}
        oldest = max((file.progress.now for file in files), default=Progress())
        self._family = oldest.family or _new_number()
        self._publishing: Sequence[JournaledFile] = ()
        self.are_joined = False

    def commit(self, files: Collection[JournaledFile], step: int, has_room: bool = False) -> None:
        """Records that these files, whose rows are all written, are at `step`."""
        group = self._next_commit, len(files), self._family
        for file in files:
            file.progress.prepare((*self.fresh_marks(file, step), *group), has_room)
        self._publishing = [*files]
        self.finish(has_room)

    def finish(self, has_room: bool = False) -> None:
        """Publishes what is prepared, also if Ctrl-C has cut that short."""
        if self._publishing:
            for file in self._publishing:
                file.progress.publish(has_room)
            self._next_commit += 1
            self._publishing, self.are_joined = (), True

    def amend(self, file: JournaledFile, marks: Sequence[int]) -> None:
        """Gives one file another step, mark and origin, for a change that is no update."""
        if not self.are_joined:  # so that each file knows of the others from now on
            group = self._next_commit, len(self._places), self._family
            for each in self._places:
                each.begin_changes()
                each.progress.prepare((*each.progress.now[:3], *group))
            self._publishing = [*self._places]
            self.finish()
        file.begin_changes()
        file.progress.prepare((*marks, *file.progress.now[3:6]))
        file.progress.publish()

    def note_edit(self, file: JournaledFile) -> None:
        """Gives a file another mark at the same step. Ranks that edit alike get the same."""
        now = file.progress.now
        step, mark, origin = self.fresh_marks(file, now.step)
        self.amend(file, (step, hash((mark, now.mark)) % _NUMBERS + 1, origin))

    def fresh_marks(self, file: JournaledFile, step: int) -> tuple[int, int, int]:
        """Gives the step, mark and origin that a file is to have at `step`."""
        place = self._places[file]
        origin = file.progress.now.origin or hash((self.seed, place)) % _NUMBERS + 1
        return step, hash((self.seed, place, step)) % _NUMBERS + 1, origin


def _new_number() -> int:
    return 1 + secrets.randbelow(_NUMBERS)


def check_none_is_lost(files: Collection[JournaledFile], absent: Sequence[str]) -> None:
    """Refuses to make new files if the others were trained beside one that is not there."""
    if absent and (parted := _parted(_outcomes(files))):
        raise InputError(
            f"there is no {' or '.join(map(repr, absent[:8]))}, but {parted[0].file.path!r} was "
            f"trained beside a file that these tables lack; put that back, or {_ACCEPT}, and new "
            "rows for the rest"
        )


def recover(files: Collection[JournaledFile], accepts_torn: bool) -> None:
    """Brings files that were just opened to their last whole step."""
    outcomes = _outcomes(files)
    damage = _describe_damage(outcomes)
    if damage and not accepts_torn:
        raise InputError(damage)
    for file, outcome in outcomes.items():
        if outcome != file.progress.now:
            file.progress.prepare(outcome[:6])
            file.progress.publish()
        # After a restart, the journal may have lost pages too.
        if file.progress.is_marked_changed():
            file.undo_update()
        file.journal.clear()
    if damage:
        for file in files:
            file.progress.mark_changed()
        Committer(files).commit(files, max(outcome.step for outcome in outcomes.values()))


def _outcomes(files: Collection[JournaledFile]) -> dict[JournaledFile, Progress]:
    """Gives each file's progress, or what it had prepared if another file has published that."""
    published, outcomes = {file.progress.now.commit for file in files}, {}
    for file in files:
        now, prepared = file.progress.now, file.progress.prepared
        follows = prepared and prepared.commit != now.commit and prepared.commit in published
        outcomes[file] = prepared if prepared and follows else now
    return outcomes


def _parted(outcomes: dict[JournaledFile, Progress]) -> list[JournaledFile]:
    """Lists the files whose last commit included a file that is not among these."""
    present = collections.Counter(outcome.commit for outcome in outcomes.values())
    return [file for file, outcome in outcomes.items() if present[outcome.commit] < outcome.members]


def _describe_damage(outcomes: dict[JournaledFile, Progress]) -> str | None:
    """Says why these files cannot be brought to one whole step, or gives None if they can."""
    for file in outcomes:
        if file.progress.may_have_lost_pages():
            return (
                f"{file.file.path!r} may have lost pages: it was left open with changes that were "
                "not flushed, before a restart or on another machine; put back a copy that was "
                f"flushed, or {_ACCEPT}"
            )
    parted = dict.fromkeys(_parted(outcomes))
    for file in {outcomes[each].commit: each for each in parted}.values():
        ours = outcomes[file]
        for other, theirs in outcomes.items():
            is_kin = theirs.commit != ours.commit and theirs.family in (0, ours.family)
            # One that is ahead, and lacks no file, has since been trained by itself.
            if is_kin and (theirs.step < ours.step or other in parted):
                return (
                    f"{file.file.path!r}, at step {ours.step}, and {other.file.path!r}, at step "
                    f"{theirs.step}, are from different moments of training; put back copies that "
                    f"were made together, or {_ACCEPT}"
                )
    return None
