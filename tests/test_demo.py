import os
import re
import subprocess
import sys


def test_the_demo_learns_and_a_second_run_compiles_nothing(tmp_path, pytestconfig):
    # One thread, since waiting threads spin, which is slow on a busy machine.
    common = os.environ | {"FBGEMM_JIT_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}

    def run(**environment):
        done = subprocess.run(
            [sys.executable, pytestconfig.rootpath / "examples/movielens.py", "--epochs", "2"],
            env=common | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        rows = re.findall(r"(?m)^(mean rating|fbgemm_jit|plain PyTorch) +(\d\.\d+)", done.stdout)
        return done, {name: float(error) for name, error in rows}

    first, errors = run(FBGEMM_JIT_SIDE_BUILDS="1")
    assert re.findall(r"fbgemm_jit: building (\w+)", first.stderr) == ["lookup", "update"]
    assert "GroupLens" in first.stdout
    assert len(re.findall(r"(?m)^epoch", first.stdout)) == 2
    assert errors["fbgemm_jit"] < 0.9 * errors["mean rating"]
    assert abs(errors["fbgemm_jit"] - errors["plain PyTorch"]) < 1e-3

    second, again = run(PATH="")
    assert "fbgemm_jit:" not in second.stderr
    assert again == errors


def test_the_fused_sequence_model_matches_its_twin(pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "examples/sasrec.py", "--epochs", "2"]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    plain, fused = ([*map(float, row)] for row in re.findall(r"(?m)(\d\.\d+) +(\d\.\d+)$", output))
    assert abs(fused[0] - plain[0]) < 1e-3 and abs(fused[1] - plain[1]) < 0.004
    assert fused[0] < 7.5 and fused[1] > 0.015  # guessing gives 7.7 and 0.004


def test_the_serving_example_trades_size_for_error_and_plots_it(tmp_path, pytestconfig):
    plot = tmp_path / "new" / "plot.png"
    done = subprocess.run(
        [sys.executable, "-m", "examples.serving", "--epochs", "2", "--plot", plot],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"(?m)^(\w+) +(\d+) +(\d\.\d+) +\d+\.\d+$", done.stdout)
    size, error = ({row[0]: float(row[column]) for row in rows} for column in (1, 2))
    assert sorted(size, key=size.get)[:5] == ["int2", "int4", "fp8", "int8", "fp16"]
    assert error["fp32"] == error["trained"] != error["int2"]
    assert abs(error["int8"] - error["trained"]) < 1e-3
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_stream_example_learns_by_key_and_feeds_a_server(tmp_path, pytestconfig):
    plot = tmp_path / "plot.png"
    command = [sys.executable, "-m", "examples.stream", "--ratings", "6000", "--plot", plot]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment, text=True)
    error = {name: float(n) for name, n in re.findall(r"(?m)^(\w+).* (\d\.\d{4})$", output)}
    # A server that got no delta would predict the middle of the scale, for an error of 1.2.
    assert error["keyed"] < error["served"] < 1.12 and error["keyed"] < error["modulo"]
    assert plot.read_bytes().startswith(b"\x89PNG")
