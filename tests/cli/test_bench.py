"""`python -m nccl bench`: its arithmetic and its checks, never its speed."""

import json

import pytest

from nccl._cli import main
from nccl._cli._data import ELEMENTS
from nccl._cli._trial import COLLECTIVES, Trial, bus_factor
from support import faulty
from support.launchers import NCCL4PY, launch, require_modules, run
from support.ranks import run_ranks

BENCH = [*NCCL4PY, "bench", "-n", 2, "-w", 1]


def test_the_table():
    done = launch(*BENCH, "all_reduce", "--ranks", 2, "-b", 8, "-e", "2k", "-f", 16, "-d", "half")
    assert all(
        word in done.stdout for word in ("size", "count", "time", "algbw", "busbw", "#wrong")
    )
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith(" ")]
    assert [row[:4] for row in rows] == [
        [str(size), str(size // 2), "float16", "sum"] for size in (8, 128, 2048)
    ]
    assert {(row[7], row[11]) for row in rows} == {("0", "0")}


def test_json_under_a_launcher():
    options = "allgather", "-b", 1, "-e", "1M", "-f", 1024, "--json"
    report = json.loads(launch(*run(3), *BENCH[1:], *options).stdout)
    assert (report["collective"], report["ranks"], report["wrong"]) == ("allgather", 3, 0)
    assert [(row["size"], row["count"]) for row in report["rows"]] == [(1020, 85), (1048572, 87381)]
    for row in report["rows"]:
        result = row["in_place"]
        assert result["algbw_gbps"] == pytest.approx(row["size"] / result["time_us"] / 1000)
        assert result["busbw_gbps"] == pytest.approx(result["algbw_gbps"] * 2 / 3)


def test_bus_factors_are_those_of_rccl_tests():
    factors = {name: bus_factor(name, 4) for name in COLLECTIVES}
    assert factors.pop("allreduce") == 1.5
    assert [factors.pop(name) for name in ("reduce", "broadcast", "sendrecv")] == [1, 1, 1]
    assert set(factors.values()) == {0.75}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_every_collective_has_the_right_answer(name):
    def body(comm):
        collective = COLLECTIVES[name]
        op = "max" if collective.reduces else ""
        return [
            Trial(comm, name, ELEMENTS[element], op, count, in_place).count_wrong()
            for element, count in (("int32", 300_000), ("bfloat16", 5))
            for in_place in {False, collective.has_in_place}
        ]

    assert not any(wrong for rank in run_ranks(3, body) for wrong in rank)


@pytest.mark.host
def test_wrong_results_are_counted_and_fail_it(tmp_path):
    variables = {"NCCL_LIBRARY": faulty.build(tmp_path), "FAULT": "ncclAllReduce"}
    done = launch(*BENCH, "-b", "2M", "-e", "2M", "--json", env=variables, status=1)
    (row,) = json.loads(done.stdout)["rows"]
    assert (row["out_of_place"]["wrong"], row["in_place"]["wrong"]) == (1, 1)


def test_a_size_beyond_the_address_space():
    done = launch(*BENCH, "--ranks", 1, "-b", "500000G", status=1)
    assert "out of memory" in done.stderr and "Traceback" not in done.stderr


def test_a_folder_is_refused_as_the_plot_before_measuring(tmp_path):
    require_modules("matplotlib")
    (tmp_path / "chart.png").mkdir()
    assert "is a folder" in launch(*BENCH, "--plot", tmp_path / "chart.png", status=2).stderr


def test_the_plot(tmp_path):
    require_modules("matplotlib")
    launch(*BENCH, "sendrecv", "-e", 64, "--plot", tmp_path / "a chart.svg")
    assert "bus bandwidth (GB/s)" in (tmp_path / "a chart.svg").read_text()


@pytest.mark.thread_unsafe(reason="captures output")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-b 12Q", "not a size such as 8, 64K or 1G"),
        ("-b 0", "not a size"),
        ("-b 99999999999999G", "not a size"),
        ("-f 1", "2 or more"),
        ("-b 1g -e 1K", "-e (1024 bytes) is below -b (1073741824 bytes)"),
        ("nonsense", "reduce_scatter"),
        ("-d fp8_e4m3 -o prod", "sum, max, min only"),
        ("--plot /dev/null/chart.txt", "argument --plot"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    try:
        status = main(["bench", *arguments.split()])
    except SystemExit as usage_error:
        status = usage_error.code
    assert status != 0
    assert message in capsys.readouterr().err
