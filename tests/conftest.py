import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urljoin

import pytest
from browsing import wait_for_measurements
from helpers import ROOT, TOY_AGE_RECIPE, TOY_RECIPE, serve_app, write_toy_peta, write_toy_utkface
from hypothesis import settings
from playwright.sync_api import expect, sync_playwright

from softbio.cli import main
from softbio.data import read_dataset
from softbio.training.recipe_file import read_recipe
from softbio.training.train import train_model

# It imports Flower, which only examples/federated/flower puts on the path.
collect_ignore = ["federated/run_in_process.py"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def export_warning_filters(pytestconfig):
    """Apply ``filterwarnings`` to subprocesses too, such as the server of the browser tests."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONWARNINGS", ",".join(pytestconfig.getini("filterwarnings")))
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test that uses the ``browser`` or ``real_data`` fixture with that name.

    Under xdist, the browser tests share a worker and so one server, as do the tests of one module.
    """
    for item in items:
        names = {"browser", "real_data"} & set(getattr(item, "fixturenames", ()))
        for name in names:
            item.add_marker(name)
        item.add_marker(
            pytest.mark.xdist_group("browser" if "browser" in names else item.path.stem)
        )


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SOFTBIO_DATA"):
        pytest.skip("set SOFTBIO_DATA to a directory that holds the data sets")
    return Path(os.environ["SOFTBIO_DATA"])


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    return write_toy_peta(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def toy_recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "toy.toml"
    path.write_text(TOY_RECIPE)
    return str(path)


@pytest.fixture(scope="session")
def trained_directory(tmp_path_factory, toy_data, toy_recipe):
    """A trained model's directory, which tests must not modify."""
    output_directory = tmp_path_factory.mktemp("trained") / "toy"
    train_model(read_recipe(toy_recipe), read_dataset(toy_data), output_directory)
    return output_directory


@pytest.fixture
def custom_model_directory(trained_directory, tmp_path):
    return Path(shutil.copytree(trained_directory, tmp_path / "models" / "mine"))


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run a command in an empty directory. ``error`` is the one-line message of a failure."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SOFTBIO_MODELS", raising=False)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["softbio", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        code = exit_info.value.code
        error = code if isinstance(code, str) else ""
        assert "\n" not in error
        return SimpleNamespace(ok=not code, out=stdout, err=stderr, error=error)

    return run_command


@pytest.fixture(scope="session")
def toy_faces(tmp_path_factory):
    return write_toy_utkface(tmp_path_factory.mktemp("faces"))


@pytest.fixture(scope="session")
def age_recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "age.toml"
    path.write_text(TOY_AGE_RECIPE)
    return str(path)


@pytest.fixture(scope="session")
def trained_age_directory(tmp_path_factory, toy_faces, age_recipe):
    output_directory = tmp_path_factory.mktemp("trained") / "toy-age"
    train_model(read_recipe(age_recipe), read_dataset(toy_faces), output_directory)
    return output_directory


CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update "
    "--disable-sync --use-fake-device-for-media-stream --use-fake-ui-for-media-stream"
)

# Changes Compare's example as if it were the opening one, so the other tabs keep their own.
SELECT_EXAMPLE_SCRIPT = """picture => {
    const overrides = {picture, person_box: null, attribute: null, side: null};
    Object.assign(window.softbio.getState('compare'), overrides);
    window.softbio.dispatch('compare');
}"""

expect.set_options(timeout=120_000)


@pytest.fixture(scope="session")
def browser():
    names = (os.environ.get("SOFTBIO_CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if not path and not os.environ.get("CI"):
        pytest.skip("install Chromium, or set SOFTBIO_CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS.split())


@pytest.fixture(scope="session")
def create_server_command(tmp_path_factory):
    """Return the command that runs a script through ``run_cached.py``. Servers share the cache."""
    prefix = [sys.executable, ROOT / "tests/run_cached.py", tmp_path_factory.mktemp("measurements")]
    return lambda script_path=ROOT / "app.py": [*prefix, script_path]


@pytest.fixture(scope="session")
def server_url(tmp_path_factory, trained_directory, trained_age_directory, create_server_command):
    directory = tmp_path_factory.mktemp("server")
    shutil.copytree(trained_directory, directory / "models" / "<i>mine")
    shutil.copytree(trained_age_directory, directory / "models" / "<b>ages")
    markup_directory = shutil.copytree(trained_directory, directory / "models" / "strange")
    config = markup_directory / "config.json"
    specs = {name: {"label": name, "group": "<u>own"} for name in ("<u>a", "b", "c")}
    renamed = {"attributes": list(specs), "specs": specs}
    config.write_text(json.dumps(json.loads(config.read_text()) | renamed))
    damaged = shutil.copytree(trained_directory, directory / "models" / "damaged")
    (damaged / "model.safetensors").write_text("no")
    with serve_app(directory, create_server_command(), SOFTBIO_MODELS="models") as url:
        yield url


@pytest.fixture
def open_url(browser):
    """Open a URL in a new session, and assert that it sends no request to another host."""
    contexts, external_urls = [], []

    def open_page(url, width=1440, height=900, **options):
        viewport = {"width": width, "height": height}
        contexts.append(browser.new_context(viewport=viewport, **options))
        page = contexts[-1].new_page()
        allowed_prefixes = (urljoin(url, "/"), "data:", "blob:")
        page.on(
            "request",
            lambda request: (
                request.url.startswith(allowed_prefixes) or external_urls.append(request.url)
            ),
        )
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert external_urls == []


@pytest.fixture
def open_session(open_url):
    """Open the Compare tab in a new session.

    The opening example depends on the weights, so ``example`` is then selected, unless it is None.
    The server measures each example once.
    """

    def open_page(url, width=1440, height=900, example="Pedestrian in red", **options):
        page = open_url(url, width, height, **options)
        expect(page.locator("#chart .bars")).to_have_count(2)
        if example:
            page.evaluate(SELECT_EXAMPLE_SCRIPT, example)
            wait_for_measurements(page)
        return page

    return open_page


@pytest.fixture
def page(open_session, server_url):
    return open_session(server_url)
