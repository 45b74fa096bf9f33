"""The C++ tests, on the stand-in driver, under each sanitizer."""

import os

import pytest

from tests.support.toolchains import SANITIZERS, build, fixed_addresses, sanitized


@pytest.mark.timeout(900)
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_native_tests_pass(sanitizer, builds, tmp_path):
    (log := tmp_path / "log").touch()
    ctest = ["ctest", "--output-on-failure", "--no-tests=error"]
    environ = os.environ | {"STANDIN_LOG": str(log)}
    printed = build(*fixed_addresses(), *ctest, cwd=sanitized(builds, sanitizer), env=environ)
    assert ("Sanitizer.Reports" in printed) == (sanitizer == "thread")
    assert "VIOLATION" not in log.read_text()
    if "Gpu." not in printed:
        pytest.skip("the table passed; for the GPU's tests run `scripts/test --all`")
