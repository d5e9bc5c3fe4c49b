import re
import sys

import pytest

from fbgemm_jit.jit.progress import announce


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_sees_the_line_begin_and_a_log_gets_it_whole(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with announce("building it"):
        early = capsys.readouterr().err
    assert early == ("fbgemm_jit: building it ... " if is_terminal else "")
    assert re.fullmatch(
        r"fbgemm_jit: building it \.\.\. \d+\.\d s\n", early + capsys.readouterr().err
    )
