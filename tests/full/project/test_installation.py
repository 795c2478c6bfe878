"""The package as users install it: outside the checkout, with its four dependencies alone."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import streamconv
from tests.support import DATA, FIXTURES, ROOT, TOOLS, arguments, contents, expected
from tests.support.versions import lowest_versions

NOBODY = 65534


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name in ("streamconv", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(project):
    run(sys.executable, "-m", "build", "--wheel", project)
    return next(project.glob("dist/streamconv-*-py3-none-any.whl"))


@pytest.mark.parametrize(
    ("python", "origin", "pins"),
    [
        ("3.10", "wheel", lowest_versions()),
        ("3.11", "git", []),
        ("3.12", "wheel", ["numpy==1.26.*"]),
        ("3.13", "wheel", []),
    ],
)
def test_every_fixture_on_every_python(cli, project, wheel, tmp_path, python, origin, pins):
    run(TOOLS / f"python{python}/bin/python", "-m", "venv", "--without-pip", tmp_path / "venv")
    programs, pip = (
        tmp_path / "venv/bin",
        [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python"],
    )
    run(*pip, "install", "-q", wheel if origin == "wheel" else f"git+{project.as_uri()}", *pins)
    installed = {package["name"] for package in json.loads(run(*pip, "list", "--format=json"))}
    assert installed == {"streamconv", "numpy", "msgpack", "safetensors", "sentencepiece"}

    for fixture in FIXTURES:
        source, flags = arguments(fixture)
        flags = [flag for flag in flags if flag not in ("--dtype", "fp32", "--dtype=fp32")]
        for dtype in (
            ("keep", "fp16") if fixture == "sample" else ("bf16" if fixture == "chunked_fp32" else "fp16",)
        ):
            theirs, ours = tmp_path / f"{fixture}-{dtype}", tmp_path / "ours"
            run(
                programs / "streamconv",
                "convert",
                source,
                theirs,
                *flags,
                "--dtype",
                dtype,
                "--quiet",
                cwd=tmp_path,
            )
            cli("convert", source, ours, *flags, "--dtype", dtype)
            assert contents(theirs) == contents(ours)
            shutil.rmtree(ours)
        run(
            programs / "streamconv",
            "verify",
            source,
            theirs,
            "--quiet",
            *flags,
            "--dtype",
            dtype,
            cwd=tmp_path,
        )
    run(
        programs / "convert_hf_to_easylm",
        "--hf_model",
        DATA / "pytorch/reverse_tied",
        "--output_file=back",
        cwd=tmp_path,
    )
    assert (tmp_path / "back").read_bytes() == (DATA / "reverse_tied/model.easylm").read_bytes()
    text = expected("sample")["text"]
    assert "0.3699" in run(programs / "streamconv", "score", "sample-keep", "--text", text, cwd=tmp_path)
    run(
        programs / "convert_easylm_to_hf",
        "--load_checkpoint",
        DATA / "sample",
        "--output_dir=x",
        cwd=tmp_path,
    )


def test_the_docker_images_steps_as_an_unprivileged_user(project, tmp_path):
    """No Docker engine is needed: this runs the script that the Dockerfile runs."""
    streamconv.convert(DATA / "sample", tmp_path, tokenizer=DATA / "sample")
    with tempfile.TemporaryDirectory() as name:
        image = Path(name)
        image.chmod(0o755)
        # A copy, since the checkout may be in a folder that only its owner can enter.
        shutil.copytree(TOOLS / "python3.12", image / "python", symlinks=True)
        no_compiler = {"PYTHON": str(image / "python/bin/python3.12"), "CC": "false"}
        run("sh", project / "scripts/install-slim", image / "venv", env=os.environ | no_compiler, umask=0o022)
        size = sum(path.lstat().st_size for path in (image / "venv").rglob("*"))
        print(f"installed size: {size / 1e6:.0f} MB")
        assert size <= 100e6

        source = shutil.copytree(DATA / "sample", image / "source")
        for path in (*source.iterdir(), source):
            path.chmod(0o555)
        (image / "work").mkdir()
        (image / "work").chmod(0o777)
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        options = {"env": {"HOME": "/nonexistent", "TMPDIR": "/nonexistent"}, "cwd": image / "work", **user}
        program = image / "venv/bin/streamconv"
        run(program, "convert", source, "hf", "--tokenizer", source / "tokenizer.model", **options)
        run(program, "verify", source, "hf", **options)
        assert contents(image / "work/hf") == contents(tmp_path)
        refusal = subprocess.run([program, "convert", source, source / "hf"], capture_output=True, **options)
        assert (refusal.returncode, refusal.stderr.count(b"\n")) == (1, 1)
        assert b"Permission denied" in refusal.stderr
