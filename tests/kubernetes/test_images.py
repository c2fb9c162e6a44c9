"""The Dockerfiles agree with the rest of the repository. scripts/cluster builds them."""

import os
import re

import pytest

from kube_api import CHART, TRAINING_CHART
from platform_tools import ROOT

CONTEXT = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)


@pytest.mark.parametrize("name", ["coordinator", "worker-cpu", "worker-cuda"])
def test_dockerfile_has_no_package_list_of_its_own(name):
    text = (ROOT / "deploy" / "docker" / f"{name}.Dockerfile").read_text()
    installed = set(re.findall(r"apt-get install -y --no-install-recommends (.*?) *\\\n", text))
    assert len(installed) == text.count("apt-get install")
    assert installed <= {"</tmp/packages.txt", "python3-venv"}

    scripts = re.findall(r"^RUN (\S+/\S+)", text, re.MULTILINE)
    assert scripts
    for script in scripts:
        assert os.access(ROOT / script, os.X_OK) and script.startswith(tuple(CONTEXT))
        assert 'install_missing "${build_packages[@]}"' in (ROOT / script).read_text()


def test_context_has_every_folder_that_is_built():
    built = set(re.findall(r"add_subdirectory\((\w+)\)", (ROOT / "CMakeLists.txt").read_text()))
    assert built - set(CONTEXT) == {"tests", "bench"}
    assert all((ROOT / path).exists() for path in CONTEXT)


@pytest.mark.parametrize("chart", [CHART, TRAINING_CHART], ids=lambda chart: chart.name)
def test_chart_asks_for_the_image_of_this_release(chart):
    version = re.search(r"gradcoord VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text()).group(1)
    assert f'appVersion: "{version}"' in (chart / "Chart.yaml").read_text()
