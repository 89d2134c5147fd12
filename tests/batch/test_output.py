"""A batch's output file, through interruptions and beside files that are not its own."""

import json
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from specrouter import SetupError
from specrouter.batch.jobs import Job
from specrouter.batch.output import open_output

JOBS = [Job(f"line {n + 1}", n, body={"messages": "the same"}) for n in range(3)]
SOURCE = Path(__file__)


def complete(path, jobs=JOBS, settings="0123abcd"):
    """Answers what is missing, the last job first, and returns those jobs."""
    with open_output(path, SOURCE, jobs) as output:
        output.begin(settings)
        for job in reversed(missing := output.missing):
            output.append(job, {"index": job.index, "text": "é\n\ud83d", "error": None})
        output.finish()
    return missing


@contextmanager
def room_for(size):
    """Writing fails as on a full disk: part of a line goes in, and the rest is an error."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def whole(tmp_path):
    complete(tmp_path / "whole")
    return (tmp_path / "whole").read_bytes()


def test_lines_end_in_the_inputs_order_behind_a_link_and_with_the_same_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    complete(tmp_path / "link")
    lines = (tmp_path / "real").read_text().splitlines()
    assert [json.loads(line)["index"] for line in lines] == [0, 1, 2]
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]


def test_a_file_cut_at_any_byte_is_completed(tmp_path, whole):
    for size in range(len(whole) + 1):
        (tmp_path / "out").write_bytes(whole[:size] + b"\0" * (size % 2))
        assert complete(tmp_path / "out") == JOBS[whole[:size].count(b"\n") :]
        assert (tmp_path / "out").read_bytes() == whole


def test_a_full_disk_loses_no_whole_line(tmp_path, whole):
    with pytest.raises(SetupError, match="run the same command again"), room_for(len(whole) // 2):
        complete(tmp_path / "out")
    assert complete(tmp_path / "out") == JOBS[:2]
    assert (tmp_path / "out").read_bytes() == whole


def test_a_disk_that_fills_while_lines_are_ordered_loses_none(tmp_path, whole):
    (tmp_path / "out").write_bytes(before := b"".join(reversed(whole.splitlines(True))))
    with pytest.raises(SetupError, match="cannot write"), room_for(len(whole) // 2):
        complete(tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]
    assert complete(tmp_path / "out") == []
    assert (tmp_path / "out").read_bytes() == whole


def test_a_deleted_line_is_answered_again(tmp_path, whole):
    first, _, last = whole.splitlines(True)
    (tmp_path / "out").write_bytes(first + b"\n" + last)
    assert complete(tmp_path / "out") == JOBS[1:2]
    assert (tmp_path / "out").read_bytes() == whole


@pytest.mark.parametrize(
    "data",
    [
        b"My notes",
        b"My notes\n",
        b'{"prompt": "A"}',
        b'{"id": "batch_req_123", "custom_id": "from OpenAI", "error": null}',
        b'{"id": "batch_req_123", "custom_id": "from OpenAI", "error": null}\n',
        b"\xff\xfe[\0",
    ],
)
def test_any_other_file_is_left_as_it_is(tmp_path, whole, data):
    for before in (data, whole + data):
        (tmp_path / "out").write_bytes(before)
        with pytest.raises(SetupError, match="not one that `specrouter batch` wrote"):
            complete(tmp_path / "out")
        assert (tmp_path / "out").read_bytes() == before


@pytest.mark.parametrize("size", [60, None])
def test_another_batchs_file_is_left_as_it_is_even_if_it_is_torn(tmp_path, whole, size):
    (tmp_path / "out").write_bytes(whole[:size])
    with pytest.raises(SetupError, match=r"line 1 of .* answers something that is not in"):
        complete(tmp_path / "out", [Job("line 1", 0, body={"messages": "another"}), *JOBS[1:]])
    with pytest.raises(SetupError, match="other settings"):
        complete(tmp_path / "out", settings="ffffffff")
    assert (tmp_path / "out").read_bytes() == whole[:size]


def test_a_repeated_line_is_refused(tmp_path, whole):
    (tmp_path / "out").write_bytes(whole * 2)
    with pytest.raises(SetupError, match=r"line 4 of .* repeats"):
        complete(tmp_path / "out")


def test_the_input_a_pipe_a_folder_and_a_file_in_use_are_refused(tmp_path):
    (tmp_path / "link").symlink_to(SOURCE)
    os.mkfifo(tmp_path / "pipe")
    messages = {"link": "input itself", "pipe": "ordinary", ".": "cannot write", "out": "another b"}
    with open_output(tmp_path / "out", SOURCE, JOBS):
        for name, message in messages.items():
            with pytest.raises(SetupError, match=message), open_output(tmp_path / name, SOURCE, []):
                pass
