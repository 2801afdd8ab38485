"""The RPM specs against the rest of the tree, and the checks that ci/ship makes on an RPM.

Building and installing need root, so `ci/ship --thorough rpm` does that.
"""

import re
import sys
from pathlib import Path

import pytest

TREE = Path(__file__).resolve().parents[2]
sys.path.append(str(TREE / "ci"))

from shipping import Failure, matrix, rpm, rpm_checks, rpm_roots  # noqa: E402

SPEC = (TREE / "rpm" / rpm.SPEC).read_text()


def tags(name):
    return re.findall(rf"(?m)^{name}: +(.*)$", SPEC)


def test_the_spec_agrees_with_the_project_and_the_matrix():
    project = matrix.tomllib.loads((TREE / "pyproject.toml").read_text())
    assert tags("License") == [project["project"]["license"]]
    assert tags("Summary")[0] == project["project"]["description"]
    assert tags("ExclusiveArch") == [" ".join(matrix.ARCHITECTURES)]
    assert f"python3dist(hip-python) >= {next(iter(matrix.RELEASES))}" in tags("Recommends")
    for_tests = re.findall(r"python3dist\((.*)\)", "\n".join(tags("BuildRequires")))
    assert for_tests
    assert set(for_tests) <= set(project["dependency-groups"]["test"])


def test_the_manual_lists_the_distributions_of_the_matrix():
    page = (TREE / "docs/packaging-rpm.md").read_text()
    expected = [
        (release.name, ", ".join(release.fedora), ", ".join(release.epel))
        for release in matrix.RELEASES.values()
        if release.fedora or release.epel
    ]
    assert re.findall(r"(?m)^\| (\d+\.\d+) \| (.*?) \| (.*?) \|$", page) == expected


@pytest.mark.parametrize("project", ["nccl4py", "hip-python"])
def test_lint_filters_hide_only_warnings_and_give_a_reason(project):
    text = (TREE / f"rpm/python-{project}.rpmlintrc").read_text()
    blocks = [block for block in text.split("\n\n") if "addFilter" in block]
    assert blocks
    assert all(block.startswith("# ") for block in blocks)
    assert all("W: " in line for line in text.splitlines() if "addFilter" in line)


@pytest.mark.parametrize(
    ("version", "in_rpm", "folder"),
    [
        ("0.8.1", "0.8.1", "nccl4py-%{version}"),
        ("0.8.0rc1", "0.8.0~rc1", "nccl4py-0.8.0rc1"),
        ("0.8.0.dev2", "0.8.0~~dev2", "nccl4py-0.8.0.dev2"),
    ],
)
def test_the_version_is_written_into_the_spec(version, in_rpm, folder):
    spec = rpm.with_version(SPEC, version)
    assert re.findall(r"(?m)^Version: +(.*)$", spec) == [in_rpm]
    assert f"/{folder}.tar.gz\n" in spec
    assert f"%autosetup -n {folder}\n" in spec


def test_every_release_gets_a_cell_and_a_companion_where_one_exists(monkeypatch):
    monkeypatch.setattr(rpm_roots, "python", lambda: "3.13")
    monkeypatch.setattr(matrix, "NATIVE", "x86_64")
    plan = rpm.plan(matrix.Selection((), ("x86_64",), tuple(matrix.RELEASES.values())))
    needs = {task.cell.rocm: task.needs for task in plan if task.cell}
    assert list(needs) == list(matrix.RELEASES)
    assert needs["6.2"] == (rpm.BUILD,)
    assert needs["7.2"] == (rpm.BUILD, "rpm hip-python 7.2")


def test_a_missing_root_is_named_off_fedora(monkeypatch):
    monkeypatch.setattr(rpm_roots, "on_fedora", lambda: False)
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    (line,) = rpm_roots.missing(thorough=False)
    assert "root" in line
    assert "sudo" in line


GOOD_DEPENDENCIES = {
    "provides": "python3dist(nccl4py) = 0.7",
    "requires": "python3.13dist(numpy)",
    "recommends": "librccl.so.1()(64bit)\npython3dist(hip-python) >= 6.2",
}


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("provides", "python3dist(nccl4py)\nlibnccl4py-host.so()(64bit)", "private library"),
        ("requires", "python3.13dist(numpy)\npython3.13dist(hip-python)", "hard dependency"),
        ("recommends", "python3dist(hip-python)", "librccl is not recommended"),
    ],
)
def test_wrong_dependencies_fail(monkeypatch, kind, text, message):
    monkeypatch.setattr(matrix, "NATIVE", "x86_64")
    rpm_checks.check_dependencies(**GOOD_DEPENDENCIES)
    with pytest.raises(Failure, match=message):
        rpm_checks.check_dependencies(**GOOD_DEPENDENCIES | {kind: text})


@pytest.mark.parametrize(
    ("readelf", "message"),
    [
        ("(FLAGS) BIND_NOW\n[27] .debug_info PROGBITS", "not stripped"),
        ("(NEEDED) Shared library: [libc.so.6]", "linker flags"),
        ("(FLAGS) BIND_NOW\n(RUNPATH) Library runpath: [/build]", "search path"),
    ],
)
def test_wrong_linking_fails(readelf, message):
    rpm_checks.check_linking("a.so", "(FLAGS) BIND_NOW")
    with pytest.raises(Failure, match=message):
        rpm_checks.check_linking("a.so", readelf)


def test_a_file_without_the_flags_or_its_source_fails():
    folder = "/usr/src/debug/python-nccl4py-1"
    unit = f""" <0><c>: Abbrev Number: 1 (DW_TAG_compile_unit)
    <d>   DW_AT_producer    : (strp) (offset: 0x2a): GNU C11 14.2.0 -g -O3 -fexceptions
    <12>   DW_AT_name        : (line_strp) (offset: 0): src/a.c
    <16>   DW_AT_comp_dir    : (line_strp) (offset: 0x8): {folder}
"""
    sources = [f"{folder}/src/a.c"]
    rpm_checks.check_units("a.so", unit, {"-fexceptions"}, sources)
    with pytest.raises(Failure, match="without -fstack-protector-strong"):
        rpm_checks.check_units("a.so", unit, {"-fexceptions", "-fstack-protector-strong"}, sources)
    with pytest.raises(Failure, match="debugsource lacks"):
        rpm_checks.check_units("a.so", unit, {"-fexceptions"}, [])
    with pytest.raises(Failure, match="none of our C files"):
        rpm_checks.check_units("a.so", "", {"-fexceptions"}, sources)
