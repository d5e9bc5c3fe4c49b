"""The notebook, in a real Jupyter kernel."""

import base64
import os
import signal
import threading

import pytest

from tests.jit.workers import Machine, is_running, wait_until

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")


def test_the_tutorial_runs_and_can_be_edited_and_interrupted(pytestconfig, tmp_path):
    notebook = nbformat.read(pytestconfig.rootpath / "examples" / "tutorial.ipynb", 4)
    machine = Machine(tmp_path)
    client = nbclient.NotebookClient(notebook, timeout=300)
    positions = {cell.id: i for i, cell in enumerate(notebook.cells) if "outputs" in cell}

    def run(name, source=None):
        cell = notebook.cells[positions[name]]
        cell.source = source or cell.source
        client.execute_cell(cell, positions[name])
        return "".join(out.text for out in cell.outputs if out.get("name") == "stdout")

    def last_numbers(text):
        return [float(line.split()[-1]) for line in text.splitlines()]

    def interrupt_the_build(pid, builds_so_far):
        wait_until(lambda: len(machine.compiler.pids()) > builds_so_far)
        os.killpg(pid, signal.SIGINT)  # as Jupyter does

    environment = machine.environment | {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    with client.setup_kernel(env=environment, cwd=tmp_path):
        printed = {name: run(name) for name in positions}
        assert max(last_numbers(printed["fuse"] + printed["optimizer"])) < 0.2
        assert "struct Rule" in printed["source"] and "m::sign(" in printed["source"]
        hashed, keyed, users = last_numbers(printed["keys"])
        assert keyed < 0.2 < hashed and users == 2000
        fp32, int8, int4 = last_numbers(printed["quantize"])
        assert abs(int8 - fp32) < 0.002 and int8 < int4
        for name in ("plot-rules", "plot-keys", "plot-formats"):
            (figure,) = notebook.cells[positions[name]].outputs
            assert base64.b64decode(figure.data["image/png"]).startswith(b"\x89PNG")

        uphill = notebook.cells[positions["optimizer"]].source.replace("weight - ", "weight + ")
        machine.compiler.stall.touch()
        kernel = client.km.provisioner.pid, len(machine.compiler.pids())
        threading.Thread(target=interrupt_the_build, args=kernel).start()
        with pytest.raises(nbclient.exceptions.CellExecutionError, match="KeyboardInterrupt"):
            run("optimizer", uphill)
        wait_until(lambda: not is_running(machine.compiler.pids()[-1]))
        machine.compiler.stall.unlink()
        assert last_numbers(run("optimizer"))[0] > 10
