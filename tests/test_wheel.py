"""`make check-install` goes on to install the wheel and use it."""

from tests.installing import build_wheel, check_wheel


def test_the_wheel_holds_the_package_and_its_data_and_nothing_else(tmp_path):
    check_wheel(build_wheel(tmp_path, "--no-build-isolation", "--no-index"))
