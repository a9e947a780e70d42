import os
import subprocess
import sys

import pytest

from coalscope import cli, workflows

COMMANDS = ["features", "classify", "segment", "evaluate", "calibrate", "report"]
COMMANDS += ["train-classifier", "train-segmenter", "label"]
START_SCRIPT = """
import os, sys
from coalscope.cli import main
try:
    main()
finally:
    print(sorted({"numpy", "jax", "pandas", "sklearn"} & set(sys.modules)))
    print(os.environ["JAX_COMPILATION_CACHE_DIR"])
    import jax
    print(jax.config.jax_compilation_cache_max_size)
"""


def test_help_imports_no_numerical_library_and_limits_kernel_cache(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= {"XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", START_SCRIPT, "--help"]
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    assert lines[-3] == "[]"
    assert "coalscope" in lines[-2]
    assert int(lines[-1]) == cli.MAX_KERNEL_CACHE_BYTES


def test_help_lists_commands_in_order_of_use(run_command):
    lines = run_command("--help").output.partition("Commands:")[2].strip().splitlines()
    commands = [line.split()[0] for line in lines]
    order = ["demo", "stitch", "label", "segment", "count", "report"]
    assert not any(line.endswith("...") for line in lines)
    assert [command for command in commands if command in order] == order


def test_bug_is_not_reported_as_user_error(run_command, monkeypatch):
    monkeypatch.setattr(workflows, "features", lambda *_, **__: int("not a number"))
    with pytest.raises(ValueError, match="invalid literal"):
        run_command("features", ".", "-o", "out.csv")


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_has_example(run_command, command):
    assert f"  coalscope {command} " in run_command(command, "--help").output


@pytest.mark.parametrize(
    ("args", "expected_text"),
    [
        ("demo -o .", "is not empty"),
        ("report nowhere -o out", "nowhere"),
        ("report . -o out", "holds no images"),
        ("report . -o out --name resin", "NAME=VALUE"),
        ("report . -o out --name 0=a,1=b", "NAME=VALUE"),
        ("report . -o out --weight a=1,5", "NAME=NUMBER"),
        ("report . -o out --settings notes.txt", "notes.txt: "),
        ("calibrate --standard dark.tif -o out", "PERCENT=IMAGE"),
        ("calibrate --standard 0=dark.tif", "either -o"),
        ("classify notes.txt . -o out.csv", "notes.txt is not a coalscope model"),
        ("train-classifier . -o notes.txt", "notes.txt exists"),
        ("train-segmenter . . -o .", "is a directory"),
        ("train-segmenter . . -o notes.txt/model", "notes.txt"),
    ],
)
def test_user_error_prints_one_line(run_command, tmp_path, monkeypatch, args, expected_text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    (line,) = run_command(*args.split(), status=1).stderr.splitlines()
    assert expected_text in line
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("command", COMMANDS)
def test_image_command_accepts_plane(run_command, command):
    assert "--plane" in run_command(command, "--help").output


def test_demo_without_output_classifies_textures(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    default, paper = (
        float(part.split()[0]) for part in run_command("demo").output.split("Accuracy:")[1:]
    )
    assert default > 0.95 and paper > 0.5
    assert not any(tmp_path.iterdir())


DAMAGED_CACHE_SCRIPT = """
import jax, pathlib, warnings
from coalscope import cli
cli.app = lambda: None
cli.main()
def list_entries():
    jax.clear_caches()
    jax.jit(lambda x: x + 1)(1)
    return list(pathlib.Path(jax.config.jax_compilation_cache_dir).glob("*-cache"))
for entry in list_entries():
    entry.write_bytes(b"cut")
print({entry.read_bytes() == b"cut" for entry in list_entries()})
"""


def test_damaged_kernel_cache_entry_is_deleted_silently(tmp_path):
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    env |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    process = subprocess.run(
        [sys.executable, "-c", DAMAGED_CACHE_SCRIPT], env=env, capture_output=True, text=True
    )
    assert process.stdout == "{False}\n" and "cache" not in process.stderr
