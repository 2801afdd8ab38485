"""`python -m nccl explain` on made-up dumps, and `run` on real ones."""

import json
import os
import re
import sys
import time
from pathlib import Path

import pytest

from nccl import _dumps
from nccl._cli import main
from nccl.core import CallRecord
from nccl.core._diagnostics import snapshots
from nccl.core._engine.records import About
from support.launchers import NCCL4PY, launch, require_modules, run, write_script
from support.machine import on_gpu
from support.ranks import rank_scripts
from support.scripts import read_line

pytestmark = pytest.mark.thread_unsafe(reason="captures output")


def collective(number, progress="finished", kind="allreduce", count=4096, **more):
    call = CallRecord(number, number, kind, count, "bfloat16", None, None, None, progress, None)
    return call._replace(**more)


def history(begun, last="finished", rest="finished", **more):
    """The end of so many all-reduces, of which the last has its own progress and fields."""
    calls = [collective(n, rest) for n in range(max(1, begun - 9), begun)]
    return [*calls, collective(begun, last, **more)] if begun else []


def transfer(sequence, kind, peer, progress="failed", count=8):
    return CallRecord(sequence, None, kind, count, "int8", None, None, peer, progress, None)


def entry(rank, nranks, calls, name="tp", error=""):
    begun = max((call.collective or 0 for call in calls), default=0)
    place = {"id": f"id of {name}", "name": name, "rank": rank, "nranks": nranks, "state": "ready"}
    return place | {"error": error, "collectives": begun, "calls": calls}


def dump_text(pid, entries, time=1e9):
    """In version 1 of the format, which every release must go on reading."""
    head = {"format": _dumps.FORMAT, "version": 1, "host": "node", "pid": pid, "time": time}
    rest = {"reason": "timeout", "fields": CallRecord._fields, "communicators": entries}
    return json.dumps(head | rest, separators=(",", ":"))


@pytest.fixture
def explain(tmp_path, capsys):
    """The lines for processes, each a history in "tp", a list of entries, or None for no dump."""

    def explain(*processes):
        for rank, each in enumerate(processes):
            if each is not None:
                whole = each and isinstance(each[0], dict)
                entries = each if whole else [entry(rank, len(processes), each)]
                (tmp_path / f"nccl4py-node-{rank}.json").write_text(dump_text(100 + rank, entries))
        assert main(["explain", str(tmp_path)]) == 0
        return capsys.readouterr().out.splitlines()

    return explain


def test_a_rank_that_has_stopped(explain):
    assert explain(*[history(1042, "failed")] * 7, history(1041)) == [
        'call 1,042 on "tp": ranks 0-6 wait in allreduce of 4,096 bfloat16; '
        "rank 7 stopped after call 1,041 (pid 107 on node)."
    ]


@pytest.mark.parametrize(
    ("histories", "words"),
    [
        pytest.param(
            [history(5, "failed"), None, history(5, "in library"), None],
            "call 5 .*ranks 0, 2 wait.*; ranks 1, 3 left no dump",
            id="no dump",
        ),
        pytest.param(
            [history(4, "failed"), history(5, "failed"), None],
            "call 5 .*rank 1 waits.*rank 0 got no further than call 4.*rank 2 left no dump",
            id="a survivor fails a call early",
        ),
        pytest.param(
            [history(9, "queued", "queued"), history(6, "queued", "queued")],
            "call 7 .*rank 0 waits in allreduce.*rank 1 stopped after call 6",
            id="a GPU with no timeout",
        ),
        pytest.param(
            [history(8, "queued"), history(6)],
            "call 7 .*rank 0 waits in allreduce.*rank 1 stopped after call 6",
            id="a GPU that has finished a broadcast without it",
        ),
        pytest.param(
            [history(5000, "queued", "queued"), history(6)],
            "call 7 .*rank 0 waits in a call that its history has lost; rank 1 stopped",
            id="beyond the history",
        ),
        pytest.param(
            [history(1, "failed"), []], "call 1 .*rank 1 made no collective", id="the first call"
        ),
        pytest.param(
            [history(3, "failed", where="a.py:9"), history(2, where="]]}.py:7")],
            r"wait.* at a\.py:9; rank 1 stopped after call 2 at \]\]}\.py:7",
            id="lines",
        ),
        pytest.param(
            [
                [entry(r, 2, history(3, "failed"), error=e)]
                for r, e in enumerate(("X", "TimeoutError"))
            ],
            "call 3 .*ranks 0, 1 wait.*no rank is missing; rank 1 got TimeoutError",
            id="all are there",
        ),
        pytest.param(
            [history(9, "failed"), [*history(6, count=7), collective(7)], history(9, "failed")],
            'call 6 on "tp": the ranks differ: ranks 0, 2 call allreduce of 4,096 bfloat16; '
            "rank 1 calls allreduce of 7 bfloat16.$",
            id="an earlier difference",
        ),
        pytest.param(
            [[entry(r, 2, history(3, "failed"), error="RanksDiffer: in\n layout")] for r in (0, 1)],
            "^in layout$",
            id="a difference that only the check sees",
        ),
        pytest.param(
            [
                [transfer(1, "send", 1), transfer(2, "recv", 2)],
                [transfer(1, "recv", 0, "finished")],
                [],
            ],
            "rank 0 waits in recv of 8 int8, peer 2; rank 2 did not make the matching call",
            id="half a group is matched",
        ),
        pytest.param(
            [[transfer(1, "send", 1)], [transfer(1, "recv", 0, count=9)]],
            "rank 0 waits in send of 8 .*rank 1 waits in recv of 9 ",
            id="a send and its receive differ",
        ),
        pytest.param(
            [[transfer(1, "init", None)], None],
            "rank 0 waits in init.*rank 1 left no dump",
            id="init",
        ),
        pytest.param(
            [history(9, "queued", "queued")] * 2,
            "In 2 dumps, no rank is seen to wait",
            id="healthy",
        ),
    ],
)
def test_one_line_says_what_happened(explain, histories, words):
    (line,) = explain(*histories)
    assert re.search(words, line)


@pytest.mark.parametrize(
    ("histories", "words"),
    [
        pytest.param(
            [history(6, "failed"), history(5, "failed"), None],
            "call 5 .*rank 1 waits",
            id="a peer has finished the next call without it",
        ),
        pytest.param(
            [history(4, "failed"), history(5, "failed"), None],
            "call 5 .*rank 1 waits.*rank 0 got no further than call 4",
            id="a peer lacks what it had yet to send",
        ),
        pytest.param(
            [history(4, "failed"), history(4, "failed"), None],
            "call 4 .*ranks 0, 1 wait",
            id="all peers lack that",
        ),
        pytest.param(
            [history(5, "failed"), history(5, "failed"), history(2)],
            "call 5 .*ranks 0, 1 wait",
            id="it went on after an earlier dump",
        ),
    ],
)
def test_the_launchers_count_in_version_1_places_a_rank_that_left_no_dump(
    explain, tmp_path, histories, words
):
    text = dump_text(7, [entry(2, 3, []) | {"collectives": 4}])
    (tmp_path / "nccl4py-node-7-tally.json").write_text(text.replace("timeout", "tally"))
    (line,) = explain(*histories)
    stopped = "in or after" if words.startswith("call 4") else "after"
    assert re.match(rf"{words}.*; rank 2 left no dump, and stopped {stopped} call 4[ .]", line)


def test_ranks_that_wait_for_each_other_across_communicators(explain):
    lines = explain(
        [entry(0, 2, history(3, "failed")), entry(1, 2, history(7), "dp")],
        [entry(1, 2, history(2)), entry(0, 2, history(8, "in library"), "dp")],
    )
    assert re.match('Ranks wait for each other on "(tp|dp)" and "(dp|tp)"', lines[0])
    assert 'rank 1 waits instead in allreduce, call 8 on "dp"' in lines[1]
    assert 'rank 1 waits instead in allreduce, call 3 on "tp"' in lines[2]


def test_a_long_chain_of_waits_is_cut_to_its_cause(explain):
    lines = explain(*([transfer(1, "recv", rank + 1)] for rank in range(99)), [])
    assert "rank 98 waits in recv of 8 int8, peer 99; rank 99 did not make" in lines[0]
    assert lines[6:] == ["There are 93 more such findings."]


@pytest.mark.slow
def test_ten_thousand_dumps(explain):
    histories = [history(50, "failed")] * 10_000
    histories[1234], histories[9000] = history(49), None
    (line,) = explain(*histories)
    assert "ranks 0-1233, 1235-8999, 9001-9999 wait" in line
    assert re.search("rank 1234 stopped after call 49 .*; rank 9000 left no dump", line)


GOOD = dump_text(1, [entry(0, 1, history(1))])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", GOOD[:-9], "is cut off"),
        ("a.json.12.partial", GOOD, "is cut off"),
        ("a.json", "[1]", "is not a dump"),
        ("notes\x1b.txt", "", r"notes\x1b.txt is not a dump"),
        ("a.json", GOOD.replace('"version":1', '"version":3'), "has format version 3"),
        ("a.json", GOOD.replace('"calls"', '"other"'), "is damaged"),
        ("a.json", GOOD.replace('"rank":0', '"rank":"0"'), "is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_the_rest_are_used(
    tmp_path, capsys, name, text, words
):
    (tmp_path / name).write_text(text)
    assert main(["explain", str(tmp_path)]) == 1
    assert re.search(f"{re.escape(words)}.*\n.*there is no dump to read", capsys.readouterr().err)
    (tmp_path / "good.json").write_text(GOOD)
    assert main(["explain", str(tmp_path)]) == 0
    assert "In 1 dump," in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage",
    [
        ('"nranks":2', '"nranks":4000000000'),
        (",4096,", ',"4",'),
        ('"pid":1', '"pid":[1]'),
        ("1000000000.0", "1e300"),
    ],
    ids=["nranks", "count", "pid", "time"],
)
def test_a_dump_with_an_impossible_field_is_named(tmp_path, capsys, damage):
    text = dump_text(1, [entry(0, 2, history(1, "failed"))])
    (tmp_path / "bad.json").write_text(text.replace(*damage))
    assert main(["explain", str(tmp_path)]) == 1
    assert "bad.json is damaged" in capsys.readouterr().err


def test_a_huge_file_of_another_kind_is_not_read(explain, tmp_path):
    with open(tmp_path / "trace.json", "w") as trace:
        trace.truncate(2**40)
    assert "rank 1 stopped" in explain(history(2, "failed"), history(1))[0]


def test_a_difference_that_the_ranks_got_over_does_not_hide_a_later_hang(explain):
    def after_refusal(count, last):
        return [collective(1, "failed", count=count), collective(2), *last]

    waiting = [collective(3, "failed")]
    (line,) = explain(after_refusal(4, waiting), after_refusal(5, waiting), after_refusal(4, []))
    assert re.match("call 3 .* ranks 0, 1 wait .*; rank 2 stopped after call 2", line)


def test_two_jobs_in_one_folder_are_told_apart(tmp_path, capsys):
    for job, stopped in enumerate([1, 0]):
        for rank in range(2):
            calls = history(1) if rank == stopped else history(2, "failed")
            text = dump_text(10 * job + rank, [entry(rank, 2, calls) | {"id": f"{job}"}], 1e9 + job)
            (tmp_path / f"{job}-{rank}.json").write_text(text)
    assert main(["explain", str(tmp_path)]) == 0
    head, _, later, _, earlier = capsys.readouterr().out.splitlines()
    assert "several jobs" in head and "rank 0 stopped" in later and "rank 1 stopped" in earlier


@pytest.mark.host
def test_run_blames_the_rank_that_raised_and_not_the_first_to_exit(tmp_path):
    source = """
        import atexit, os
        import nccl.core as nccl
        from nccl._waiting import wait_until
        from support.processes import has_ended

        with nccl.Communicator.from_env() as comm:
            other = comm.broadcast_object(os.getpid())
            if comm.rank == 1:
                atexit.register(wait_until, lambda: has_ended(other), 60)
                raise ValueError("a bad batch")
            comm.barrier()
        """
    done = launch(*run(2), write_script(tmp_path, source), status=1)
    assert "ValueError: a bad batch" in done.stderr
    assert "nccl4py: rank 1 exited with status 1" in done.stderr


def test_what_is_not_a_folder(tmp_path, capsys):
    assert main(["explain", str(tmp_path / "missing")]) == 1
    assert "must be a folder of dumps: No such file" in capsys.readouterr().err


STALL = """
    import threading
    import nccl.core as nccl

    with nccl.Communicator.from_env(config=nccl.NCCLConfig(comm_name="tp")) as comm:
        comm.barrier()
        if comm.rank == 1:
            threading.Event().wait()
        comm.timeout = 1
        comm.barrier()
"""


@pytest.mark.kernels
def test_run_uses_the_user_s_folder_and_signal_and_no_older_dump(tmp_path):
    folder = tmp_path / "dumps"
    folder.mkdir()
    (folder / "old.json").write_text(dump_text(1, [entry(0, 2, history(1, "failed"), "old")]))
    variables = {"NCCL4PY_DUMP_DIR": folder, "NCCL4PY_DUMP_SIGNAL": "usr1"}
    done = launch(*run(2), write_script(tmp_path, STALL), env=variables, status=1)
    (line,) = re.findall("^nccl4py: (call .*)", done.stderr, re.MULTILINE)
    assert re.match('call 2 on "tp": rank 0 waits in barrier; rank 1 stopped after call 1 ', line)
    later = launch(*NCCL4PY, "explain", folder).stdout
    assert line in later and "perhaps of several jobs" in later
    assert len(os.listdir(folder)) == 3


@pytest.mark.kernels
@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "os._exit(3)"])
def test_run_leaves_the_last_call_of_a_rank_that_ends_without_a_dump(tmp_path, end):
    script = write_script(tmp_path, STALL.replace("threading.Event().wait()", f"import os; {end}"))
    variables = {"NCCL4PY_DUMP_DIR": (folder := tmp_path / "dumps"), "NCCL4PY_TIMEOUT": 60}
    status = 137 if "kill" in end else 3
    done = launch(*run(2), "--grace", 20, script, env=variables, status=status)
    line = launch(*NCCL4PY, "explain", folder).stdout
    assert re.search("; rank 1 (died|stopped) after call 1 ", line)
    assert line in done.stderr


@pytest.mark.host
def test_run_explains_a_failure_after_which_the_ranks_went_on(tmp_path):
    source = """
        import numpy as np
        import nccl.core as nccl

        comm = nccl.Communicator.from_env()
        try:
            comm.allreduce(values := np.ones(1 + comm.rank), values, nccl.SUM)
        finally:
            comm.barrier()
    """
    done = launch(*run(2), write_script(tmp_path, source), env={"NCCL4PY_CHECK": 1}, status=1)
    assert re.search("^nccl4py: call 1 .*the ranks differ", done.stderr, re.MULTILINE)


def seen(rank, nranks, calls, pid=None, name="tp", **more):
    """An entry in the present version."""
    about = About(f"id of {name}", name, rank, nranks, pid or 100 + rank)
    begun = max((call.collective or 0 for call in calls), default=0)
    known = {"own": True, "quiet": 60.0, "calls": calls}
    return snapshots.bare(about, "node", begun) | known | more


@pytest.fixture
def explain_entries(tmp_path, capsys):
    def explain(*entries):
        _dumps.write(str(tmp_path), "signal", CallRecord._fields, entries)
        assert main(["explain", str(tmp_path)]) == 0
        return capsys.readouterr().out.splitlines()

    return explain


def test_ranks_are_named_as_the_job_knows_them(explain_entries):
    (line,) = explain_entries(
        seen(0, 2, history(5), job_rank=2), seen(1, 2, history(6, "failed"), job_rank=3)
    )
    assert re.search(r"rank 1 \(job rank 3\) waits .*; rank 0 \(job rank 2\) stopped after", line)


@pytest.mark.parametrize(("quiet", "blames"), [(0.1, False), (60.0, True)])
def test_the_snapshot_of_a_job_that_is_getting_on_blames_no_one(explain_entries, quiet, blames):
    ahead, behind = history(9, "in library"), history(8)
    (line,) = explain_entries(seen(0, 2, ahead, quiet=quiet), seen(1, 2, behind, quiet=quiet))
    assert ("rank 1 stopped" in line) == blames != ("no rank is seen to wait" in line)


def test_a_finished_recovery_does_not_hide_the_present_hang(explain_entries):
    lost = {"error": "NCCLError: RemoteError", "time": time.time() - 600}
    present, earlier = explain_entries(
        *(seen(rank, 3, history(4, "failed"), name="old", **lost) for rank in (0, 1)),
        seen(2, 3, history(3), name="old", own=False, state="died"),
        seen(0, 2, history(90, "in library")),
        seen(1, 2, history(89)),
    )
    assert re.match('call 90 on "tp": rank 0 waits .*; rank 1 stopped after call 89', present)
    assert re.match('Earlier, call 4 on "old".*rank 2 died after call 3', earlier)


def test_a_grown_communicator_is_one_under_either_of_its_ids(explain_entries):
    (line,) = explain_entries(
        seen(0, 3, history(2, "failed"), id="new", alias="old/grown.0"),
        seen(1, 3, history(1), id="old/grown.0"),
        seen(2, 3, history(2, "failed"), id="new"),
    )
    assert re.search("ranks 0, 2 wait .*; rank 1 stopped after call 1", line)


def test_wrapped_communicators_of_one_size_are_not_taken_for_one(explain_entries):
    wrapped = {"id": "wrapped-1-of-size-2", "counted": False}
    lines = explain_entries(
        seen(0, 2, history(9, "failed"), pid=1, **wrapped),
        seen(0, 2, history(2), pid=2, **wrapped),
        seen(1, 2, history(2), pid=3, **wrapped),
    )
    assert "rank 0 waits" in lines[-1] and "stopped" not in "".join(lines)


@pytest.mark.host
def test_a_killed_rank_is_placed_with_no_launcher(tmp_path):
    join = "comm = nc.Communicator.init(nranks, rank, unique_id); assert_works(comm)\n"
    sources = join + "input('joined\\n'); comm.barrier()", join + "input('joined\\n')"
    with rank_scripts(*sources, env={"NCCL4PY_DUMP_DIR": tmp_path}) as (survivor, victim):
        read_line(victim), read_line(survivor)
        victim.kill()
        victim.wait()
        survivor.communicate("\n", timeout=60)
    told = launch(*NCCL4PY, "explain", tmp_path).stdout
    assert f"rank 0 waits in barrier; rank 1 died after call 1 (pid {victim.pid} " in told


@pytest.mark.slow
@pytest.mark.kernels
def test_some_seeded_trials():
    if on_gpu():
        require_modules("torch")
    done = launch(
        sys.executable,
        Path(__file__).with_name("hang_trials.py"),
        "--trials",
        3,
        "--raw",
        2,
        "--notice",
        4,
    )
    for outcome in ("1 ok: stalled", "1 ok: killed", "1 ok: differs", "3 ok: healthy", "2 ok: raw"):
        assert outcome in done.stdout
