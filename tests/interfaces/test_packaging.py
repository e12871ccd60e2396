import shutil
import zipfile
from pathlib import Path

import pytest

from tests.interfaces.conftest import EXAMPLES, ROOT, python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # From a copy, since setuptools writes beside the sources and would pack what an earlier build left there.
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "lightning_offload", source / "lightning_offload")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-c", f"import os, setuptools.build_meta as b; os.chdir({str(source)!r}); b.build_wheel('dist')")
    (built,) = source.glob("dist/*.whl")
    return built


def test_the_wheel_is_pure_typed_licensed_and_complete(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "lightning_offload").rglob("*.py")}
    assert wheel.name.endswith("py3-none-any.whl")
    assert {name for name in names if ".dist-info/" not in name} == sources | {"lightning_offload/py.typed"}
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_wheel_runs_the_main_job_with_no_compiler(wheel, tiny_model, tmp_path):
    zipfile.ZipFile(wheel).extractall("site")
    shutil.copytree(EXAMPLES, "examples")
    Path("empty").mkdir()
    script = f"""
import runpy, shutil, sys, lightning_offload
assert lightning_offload.__file__.startswith({str(tmp_path / "site")!r})
assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "ninja"]))
sys.path.insert(0, "examples")
sys.argv[1:] = ["--model", {str(tiny_model)!r}, "--steps=2", "--length=16", "--max-memory=8GiB"]
runpy.run_path("examples/finetune.py", run_name="__main__")
runpy.run_path("examples/callback_only.py", run_name="__main__")
"""
    output = python("-c", script, PATH=str(tmp_path / "empty"), PYTHONPATH=str(tmp_path / "site"))
    first_command, found, _ = output.partition("Stock Lightning loads")
    assert found and first_command.count("Offloading plan") == 1
    assert "Tip:" not in first_command and "site-packages" not in first_command, first_command
    assert "Moved per step: disk read" in output


def test_importing_pulls_in_no_optional_package():
    script = """
import sys, lightning
known = set(sys.modules)
import lightning_offload
added = {name.partition(".")[0] for name in set(sys.modules) - known}
assert not added & {"pydantic", "transformers", "peft", "pytorch_lightning"}, added
lightning_offload.DeepSpeedOffloadStrategy
assert "deepspeed" not in sys.modules
"""
    python("-c", script)
