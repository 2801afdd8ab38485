"""Whatever cannot read ci/matrix.toml agrees with it."""

import re

import pytest
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from shipping import CHECKOUT, feedstock, hip_python, matrix

PYPROJECT = matrix.tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
VERSIONS = sorted({python.removesuffix("t") for python in matrix.PYTHONS}, key=Version)
OLDEST_ROCM = next(iter(matrix.RELEASES))
RECIPES = feedstock.RECIPE_FILES


def read(path):
    return (CHECKOUT / path).read_text()


@pytest.mark.parametrize("release", matrix.RELEASES.values(), ids=matrix.RELEASES)
def test_a_release_is_pinned_consistently(release):
    assert release.hip_python.startswith(f"{release.name}.")
    assert release.rocm_core is None or release.rocm_core.startswith(f"{release.name}.")
    for filename, digest in release.wheels.items():
        assert str(parse_wheel_filename(filename)[1]) == release.hip_python
        assert re.fullmatch("[0-9a-f]{64}", digest)
    used = {name for python in matrix.PYTHONS for name in hip_python.pinned(release, python)}
    assert used == set(release.wheels)


def test_the_matrix_is_ordered_and_holds_its_default_cell():
    assert list(matrix.RELEASES) == sorted(matrix.RELEASES, key=Version)
    assert matrix.DEFAULT_PYTHON in matrix.PYTHONS
    assert hip_python.pinned(matrix.DEFAULT_RELEASE, matrix.DEFAULT_PYTHON)


def test_hip_python_exists_exactly_where_the_packages_require_it():
    for python in matrix.PYTHONS:
        for architecture in matrix.ARCHITECTURES:
            required = architecture == "x86_64" and not matrix.free_threaded(python)
            assert hip_python.exists_for(python, architecture) == required


def test_stable_abi_wheels_serve_later_pythons_with_a_gil():
    release = matrix.RELEASES["10.0"]
    assert len(hip_python.pinned(release, "3.12")) == 3
    assert hip_python.pinned(release, "3.14") == hip_python.pinned(release, "3.12")
    assert hip_python.pinned(release, "3.14t") == {}


def test_the_metadata_names_the_pythons():
    project = PYPROJECT["project"]
    assert project["requires-python"] == f">={VERSIONS[0]}"
    assert re.findall(r"Python :: (3\.\d+)", "\n".join(project["classifiers"])) == VERSIONS


def test_cibuildwheel_builds_the_same_wheels():
    settings = PYPROJECT["tool"]["cibuildwheel"]
    assert settings["build"] == [f"{matrix.abi(python)}-*" for python in matrix.PYTHONS]
    assert settings["skip"] == ["*-musllinux_*"]
    assert tuple(settings["linux"]["archs"]) == matrix.ARCHITECTURES
    for architecture in matrix.ARCHITECTURES:
        image = settings[f"manylinux-{architecture}-image"]
        assert image == f"manylinux_{matrix.GLIBC.replace('.', '_')}"


def test_the_dependency_starts_at_the_oldest_release():
    assert f"hip-python>={OLDEST_ROCM};" in read("setup.py")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_agrees_with_the_matrix_and_the_metadata(recipe):
    text = read(f"recipe/{recipe}")
    assert f"hip-python >={OLDEST_ROCM}" in text
    assert f"rocm-core >={OLDEST_ROCM}" in text
    assert f"not ({' or '.join(matrix.ARCHITECTURES)})" in text
    assert f'"<{VERSIONS[0]}"' in text or f"py<{VERSIONS[0].replace('.', '')}" in text
    project = PYPROJECT["project"]
    assert f"summary: {project['description']}\n" in text
    assert f"license: {project['license']}\n" in text
    assert f"nccl4py = {project['scripts']['nccl4py']}\n" in text
    for requirement in PYPROJECT["build-system"]["requires"]:
        assert f"- {requirement.lower().replace('>=', ' >=')}\n" in text


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_filled_in_recipe_has_the_version_and_the_hash(recipe, tmp_path):
    archive = tmp_path / "empty.tar.gz"
    archive.touch()
    text = (feedstock.write(tmp_path, recipe, archive, local=False) / recipe).read_text()
    assert re.search(rf'version(:| =) "{re.escape(matrix.VERSION)}"', text)
    assert 'sha256: "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"' in text
    assert f"url: {feedstock.ADDRESS}/" in text


@pytest.mark.parametrize("path", [*(f"recipe/{n}" for n in RECIPES), "rpm/python-nccl4py.spec"])
def test_the_address_and_the_maintainer_are_the_placeholders(path):
    text = read(path)
    addresses = re.findall(r"https?://\S+", text)
    assert addresses
    assert all(address.startswith(feedstock.ADDRESS) for address in addresses)
    assert set(re.findall(r"recipe-maintainers:\s+- (\S+)", text)) <= {feedstock.MAINTAINER}


def test_the_workflows_take_every_axis_from_the_matrix():
    workflow = read(".github/workflows/ci.yml")
    read_axes = set(re.findall(r"fromJSON\(needs\.matrix\.outputs\.(\w+)\)", workflow))
    assert read_axes == set(matrix.axes())
    for value in *matrix.PYTHONS, *matrix.RELEASES:
        assert not re.search(rf"(?<![\d.]){re.escape(value)}(?!\d)", workflow)
