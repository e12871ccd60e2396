import inspect
import re
from pathlib import Path
from urllib.parse import urlparse

import pytest
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

import lightning_offload
from tests.interfaces.conftest import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_blocks_run_in_order(page):
    # A script of its own, as a reader would run it: budgets count the whole process, and ranks start it again.
    Path("page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    python("page.py")


@pytest.mark.parametrize("page", pages_with("yaml"))
def test_yaml_blocks_are_valid_trainer_arguments(page):
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(Trainer, "trainer")
    for config in map(yaml.safe_load, blocks(page, "yaml")):
        if "trainer" in config:
            parser.parse_string(yaml.safe_dump({"trainer": config["trainer"]}))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = map(urlparse, re.findall(r"\]\(([^)\s]+)\)", prose))
    assert not [link.path for link in links if not link.scheme and not (page.parent / link.path).exists()]


@pytest.mark.parametrize("name", lightning_offload.__all__)
def test_the_reference_names_every_argument(name):
    text, public = (ROOT / "docs/reference.md").read_text("utf-8"), getattr(lightning_offload, name)
    arguments = () if name.endswith("Error") or name == "Plan" else inspect.signature(public).parameters
    assert not [word for word in (name, *arguments) if not re.search(rf"\b{word}\b", text)]
