import shutil
import subprocess
import sys

from tests.support import ROOT


def test_a_change_to_the_engine_gives_another_build(tmp_path):
    def build():
        code = "from streamconv.basics.version import build_id; print(build_id())"
        return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path)

    shutil.copytree(ROOT / "streamconv", tmp_path / "streamconv", ignore=shutil.ignore_patterns("*.pyc"))
    before = build()
    assert build() == before
    with (tmp_path / "streamconv/engine/kernels.py").open("a") as file:
        file.write("\n")
    assert build() != before
