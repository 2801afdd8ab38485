"""What must hold on Debian's librccl with no GPU. ci/debian-rccl runs this."""

import contextlib
import io
import json
import sys
import unittest
from pathlib import Path

import nccl.core
from nccl import _cli, _library, bindings

LIBRARIES = Path(sys.argv.pop()).resolve()


class DebianRccl(unittest.TestCase):
    def test_the_search_finds_it_with_one_hip_runtime(self):
        library = _library.load()
        self.assertEqual(Path(library.path).resolve().parent, LIBRARIES)
        self.assertEqual(nccl.core.backend(), "rccl")
        self.assertEqual(len(_library.mapped("libamdhip64")), 1)

    def test_version(self):
        self.assertEqual(bindings.get_version(), 21304)
        self.assertEqual(str(nccl.core.get_version().nccl_version), "2.13.4")

    def test_unique_ids_differ(self):
        first, second = (bytes(nccl.core.get_unique_id()) for _ in range(2))
        self.assertEqual(len(first), 128)
        self.assertNotEqual(first, second)

    def test_error_strings(self):
        self.assertEqual(bindings.get_error_string(0), "no error")
        self.assertEqual(nccl.core.get_error_string(4), "invalid argument")

    def test_init_fails_with_a_clear_error(self):
        attempts = {
            "init": lambda: nccl.core.Communicator.init(1, 0, nccl.core.get_unique_id()),
            "init with a timeout": lambda: nccl.core.Communicator.init(
                1, 0, nccl.core.get_unique_id(), timeout=30
            ),
            "init_all": lambda: nccl.core.Communicator.init_all(),
            "from_env": lambda: nccl.core.Communicator.from_env(),
            "comm_init_rank": lambda: bindings.comm_init_rank(1, bindings.get_unique_id(), 0),
        }
        errors = (bindings.NCCLError, nccl.core.NcclInvalid, RuntimeError)
        causes = "no ROCm-capable device|no GPU|version 2.13.4 .* newer ROCm"
        for name, attempt in attempts.items():
            with self.subTest(name):
                with self.assertRaisesRegex(errors, causes) as caught:
                    attempt()
                print(f"\n  {name}: {caught.exception}", file=sys.stderr)

    def test_a_missing_function_is_named(self):
        self.assertFalse(nccl.core.supports("ncclCommSplit"))
        with self.assertRaisesRegex(NotImplementedError, r"ncclMemAlloc") as caught:
            bindings.mem_alloc(8)
        self.assertIn("2.13.4", str(caught.exception))

    def test_a_null_communicator_does_not_reach_the_call_that_would_crash(self):
        with self.assertRaises(bindings.NCCLError):
            bindings.allto_all(0, 0, 1, bindings.DataType.Int8, 0, 0)


class Doctor(unittest.TestCase):
    # The doctor forks, so it goes before the tests that start the library's threads.
    def test_it_reports_the_missing_gpu_and_the_old_build(self):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = _cli.main(["doctor", "--json"])
        report = json.loads(output.getvalue())
        self.assertEqual((status, report["versions"]["rccl"]), (1, "2.13.4"))
        self.assertTrue(report["versions"]["hip"].startswith("5."))
        checks = {finding["check"] for finding in report["findings"]}
        self.assertLessEqual({"no-device", "old-rccl"}, checks)


if __name__ == "__main__":
    unittest.main(defaultTest=["Doctor", "DebianRccl"], verbosity=2)
