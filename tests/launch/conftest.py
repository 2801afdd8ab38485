import os

import pytest

_OF_LAUNCHERS = ("SLURM", "OMPI", "PMI", "FLUX_", "PALS_", "MASTER_", "NCCL_HOSTID")
_OF_LAUNCHERS += ("NCCL4PY_SHARE", "NCCL4PY_REND")


@pytest.fixture
def export(monkeypatch):
    """Gives the test an environment with no launcher, and a way to set the launcher's part."""
    base = {k: v for k, v in os.environ.items() if not k.startswith(_OF_LAUNCHERS)}
    base = {k: v for k, v in base.items() if not k.endswith("_VISIBLE_DEVICES")}

    def export(text):
        monkeypatch.setattr(os, "environ", base | dict(word.split("=") for word in text.split()))

    export("")
    return export
