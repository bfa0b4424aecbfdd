import atexit
import logging
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import Mock

# Before the Hugging Face libraries read them. Downloaded models stay in the usual cache.
_CACHE = tempfile.mkdtemp(prefix="locality-tests-")
atexit.register(shutil.rmtree, _CACHE, ignore_errors=True)
for _name in ("HF_DATASETS_CACHE", "HF_ASSETS_CACHE", "HF_MODULES_CACHE", "HF_METRICS_CACHE", "HF_EVALUATE_CACHE"):
    os.environ[_name] = str(Path(_CACHE, _name.lower()))
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402
from PIL import Image  # noqa: E402

from modeling_locality import LocalityViTModel  # noqa: E402
from modeling_locality.commands.cli import main  # noqa: E402
from tests.support.hub import StandInHub  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    logging.getLogger("modeling_locality").handlers.clear()


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference outputs."""
    if "LOCALITY_TEST_DATA" not in os.environ:
        pytest.skip("LOCALITY_TEST_DATA is not set")
    return Path(os.environ["LOCALITY_TEST_DATA"])


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the Hub. This process's client talks to it too, and `hub.waits` has the waits that it skipped."""
    server = StandInHub()
    server.waits = []
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", "hf_secret_token")
    monkeypatch.setattr("modeling_locality.training.hub.retrying.sleep", server.waits.append)
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock())  # the client's own waits
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def cli(capsys):
    """Run `locality ...` in this process, check its exit status, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        actual = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert actual == status, printed
        assert "Traceback" not in printed
        return printed

    return run


@pytest.fixture
def blank_plots(monkeypatch):
    """Laying a report's plots out takes most of a tiny run's time. For tests that make many and look at none."""
    monkeypatch.setattr(
        "modeling_locality.reports.plots.save_figure", lambda _, path: Image.new("L", (9, 9)).save(path)
    )


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A disk cache of features that no other test has filled."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("modeling_locality.analysis.features.disk_cache._SPARE_BYTES", 0)
    return tmp_path / "assets"


@pytest.fixture
def backbone_passes(monkeypatch):
    """A list that gets an entry for each forward pass of a ViT."""
    passes = []
    original = LocalityViTModel.forward
    monkeypatch.setattr(LocalityViTModel, "forward", lambda *a, **k: passes.append(1) or original(*a, **k))
    return passes


def pytest_collection_modifyitems(items):
    """The long tests start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not (item.get_closest_marker("download") or item.get_closest_marker("slow")))
