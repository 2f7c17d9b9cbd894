import os
import stat
import sys
from pathlib import Path

import pytest

from checkrail.core.console.plots import plot, plot_output
from checkrail.core.io.outputs import FileKind, Output, atomic_write
from helpers import python, refused, run

MODEL = FileKind.starting_with("a model", b"tree")


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_a_failed_write_leaves_the_old_file_and_no_draft():
    def write():
        with Output(Path("model"), MODEL).open() as file:
            file.write(b"new")
            raise OSError("No space left on device")

    Path("model").write_text("tree old")
    with refused("write-failed", "No space"):
        write()
    assert (os.listdir(), Path("model").read_text()) == (["model"], "tree old")


@pytest.mark.parametrize("before", [None, "", "tree old"])
def test_a_new_or_empty_file_or_an_earlier_result_is_written(before):
    path = Path("new/folder") / ("m" * 255)
    if before is not None:
        path.parent.mkdir(parents=True)
        path.write_text(before)
    Output(path, MODEL).write("tree new")
    assert path.read_text() == "tree new"


@pytest.mark.parametrize("output", ["in/model", "in/../in/model", "link", "hard", "in/new"])
def test_an_input_is_never_changed_by_any_of_its_names(output):
    Path("in").mkdir()
    Path("in/model").write_text("tree old")
    Path("link").symlink_to("in/model")
    Path("hard").hardlink_to("in/model")
    with refused("output-taken", "this run also uses"):
        Output(Path(output), MODEL, ["in" if output == "in/new" else "in/model"])


def test_another_kind_a_folder_and_a_read_only_file_are_refused():
    Path("config").write_text("data: a.csv")
    Path("folder").mkdir()
    Path("kept").write_text("tree old")
    Path("kept").chmod(0o444)
    for name, words in {"config": "not a model", "folder": "folder", "kept": "read-only"}.items():
        with refused("output-taken", name, words):
            Output(Path(name), MODEL)


def test_a_path_that_cannot_be_written_is_refused_before_the_work():
    Path("file").touch()
    Path("loop").symlink_to("loop")
    for name in ("file/model", "loop/model", "m" * 300):
        with refused("write-failed"):
            Output(Path(name), MODEL)


def test_a_file_that_arrives_during_the_work_is_kept():
    output = Output(Path("model"), MODEL)
    Path("model").write_text("notes")
    with refused("output-taken"):
        output.write("tree new")
    assert Path("model").read_text() == "notes"


@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o666])
def test_permissions_and_links_are_kept_from_the_first_byte(permissions):
    Path("model").write_text("tree old")
    Path("model").chmod(permissions)
    Path("latest").symlink_to("model")
    with Output(Path("latest"), MODEL).open() as file:
        assert mode(file.name) == permissions
        file.write(b"tree new")
    assert (mode("model"), Path("model").read_text()) == (permissions, "tree new")
    assert Path("latest").is_symlink()


def test_a_pipe_and_a_device_are_written_through():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    Output(Path("pipe"), MODEL).write("tree new")
    assert os.read(reader, 99) == b"tree new"
    os.close(reader)
    assert Path("pipe").is_fifo()
    terminal, device = os.openpty()
    Output(Path(os.ttyname(device)), MODEL).write("tree")
    assert os.read(terminal, 99) == b"tree"
    os.close(terminal)
    os.close(device)


def test_a_redirected_stdout_is_added_to():
    Path("log").write_text("earlier\n")
    code = (
        "from pathlib import Path; from checkrail.core.io.outputs import *;"
        "Output(Path('/dev/stdout'), FileKind.starting_with('a model', b'tree')).write('tree')"
    )
    run(["sh", "-c", '"$0" -c "$1" >> log', sys.executable, code])
    assert Path("log").read_text() == "earlier\ntree"


def test_the_draft_of_a_killed_writer_goes_and_that_of_a_living_one_stays():
    killed = """
        import os, pathlib
        from checkrail.core.io.outputs import atomic_write
        with atomic_write(pathlib.Path("out/first")):
            os.kill(os.getpid(), 9)
    """
    python(killed, status=-9)
    assert len(os.listdir("out")) == 1
    with atomic_write(Path("out/second")), atomic_write(Path("out/third")):
        assert len(os.listdir("out")) == 2
    assert sorted(os.listdir("out")) == ["second", "third"]


def test_a_lock_is_released_though_a_forked_worker_has_its_file_open():
    forks = """
        import os, pathlib
        from checkrail.core.io.outputs import locked
        reader, writer = os.pipe()
        with locked(pathlib.Path("report")):
            if os.fork() == 0:
                os.close(writer)
                os._exit(len(os.read(reader, 1)))
        with locked(pathlib.Path("report")):
            print("locked again")
    """
    assert "locked again" in python(forks, timeout=15)


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_a_plot(suffix):
    from matplotlib.figure import Figure

    path = Path(f"bins.{suffix}")
    for _ in range(2):
        with plot(plot_output(path), (1, 1)) as axes:
            axes.axis("off")
    Figure((1, 1)).savefig(path)
    with refused("output-taken", "not a plot"):
        plot_output(path)
