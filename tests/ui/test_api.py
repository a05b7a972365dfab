"""The named endpoints, through gradio_client."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from helpers import ASSETS, CROP, PORTRAIT, ROOT, TEST_IMAGES, serve_app
from PIL import Image

import softbio

AGE_MODEL = "utkface-efficientnet-b3"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serve_app(tmp_path_factory.mktemp("server")) as address:
        yield address


@pytest.fixture
def client(address, tmp_path):
    return Client(address, verbose=False, download_files=tmp_path)


def test_api_exposes_only_documented_endpoints(client):
    endpoints = client.view_api(return_format="dict")["named_endpoints"]
    assert set(endpoints) == {"/models", "/predict", "/explain", "/distance"}
    assert AGE_MODEL in [model["name"] for model in client.predict(api_name="/models")]


def test_documented_python_example_runs(address, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL
    )
    namespace = {}
    exec(code.replace("http://127.0.0.1:7860", address), namespace)
    expected = softbio.figure(PORTRAIT, "smiling").to_image()
    assert np.array_equal(Image.open(namespace["figure"]).convert("RGB"), expected)
    assert "\n20 True " in capsys.readouterr().out


def test_explain_draws_requested_method(client):
    path = client.predict(
        handle_file(CROP), "jeans", ["peta-resnet18"], method="occlusion", api_name="/explain"
    )
    expected = softbio.figure(CROP, "jeans", models="peta-resnet18", method="Occlusion").to_image()
    # The server's thread count may change the last bit of a logit.
    assert np.abs(np.array(Image.open(path).convert("RGB"), float) - expected).mean() < 0.1


def test_distance_flags_untrained_range(server_url):
    steps = Client(server_url, verbose=False).predict(
        handle_file(PORTRAIT), model="<b>ages", api_name="/distance"
    )
    assert [step["simulated_m"] for step in steps if not step["trained"]] == list(range(11, 21))


def test_age_matches_between_endpoints_and_library(client):
    expected = softbio.analyze(PORTRAIT, AGE_MODEL)[0].results[AGE_MODEL].to_dict()["age"]
    (person,) = client.predict(handle_file(PORTRAIT), api_name="/predict")
    original, *_ = client.predict(handle_file(PORTRAIT), api_name="/distance")
    assert (
        person["results"][AGE_MODEL]["age"] == original["age"] == pytest.approx(expected, abs=1e-3)
    )


def test_concurrent_clients_are_isolated(address):
    paths = sorted(ASSETS.glob("pedestrian-*")) * 2

    def predict_probability(path):
        client = Client(address, verbose=False)
        (person,) = client.predict(handle_file(path), ["peta-resnet18"], api_name="/predict")
        return person["results"]["peta-resnet18"]["attributes"]["hairLong"]["probability"]

    model = softbio.load("peta-resnet18")
    with ThreadPoolExecutor(len(paths)) as pool:
        actual = list(pool.map(predict_probability, paths))
    expected = [model.predict(path).attributes["hairLong"].probability for path in paths]
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("endpoint", "arguments", "message"),
    [
        ("/predict", {"photo": str(CROP)}, "must be uploaded"),
        ("/predict", {"models": [str(ROOT / "weights/peta-resnet18")]}, "not on offer"),
        ("/predict", {"thresholds": "best"}, "not a threshold rule"),
        ("/predict", {"framing": "wide"}, "not a framing"),
        ("/explain", {"person": 0}, "no person 0"),
        ("/explain", {"method": "magic"}, "expected one of: Grad-CAM, Occlusion"),
        ("/distance", {"photo": handle_file(TEST_IMAGES / "coffee.jpg")}, "No face"),
    ],
)
def test_invalid_request_reports_cause(client, endpoint, arguments, message):
    with pytest.raises(AppError, match=message):
        client.predict(**{"photo": handle_file(CROP)} | arguments, api_name=endpoint)


@pytest.mark.parametrize(
    ("route", "body", "status_code", "message"),
    [
        ("v2/predict", "{}", 422, "Missing argument 'photo'"),
        (
            "v2/predict",
            '{"foto": 1}',
            422,
            "Unknown argument 'foto'. /predict takes: photo, models",
        ),
        ("v2/predict", "[]", 422, "not a JSON object"),
        ("v2/predict", '{"photo": ', 400, "not valid JSON (Expecting value"),
        ("v2/perdict", "{}", 404, "No endpoint is named 'perdict'. Use: models, predict"),
        ("predict", '{"data": []}', 422, "not a list of 4 values"),
    ],
)
def test_malformed_call_reports_cause(address, route, body, status_code, message):
    headers = {"Content-Type": "application/json"}
    request = Request(f"{address}/gradio_api/call/{route}", body.encode(), headers)
    with pytest.raises(HTTPError) as error_info:
        urlopen(request)
    with error_info.value as response:
        assert response.code == status_code
        assert message in json.load(response)["detail"]


def test_documented_curl_example_runs(address):
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL)
    script = script.replace("http://127.0.0.1:7860", address)
    stdout = subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True, timeout=120)
    ((person,),) = json.loads(stdout.rpartition("data: ")[2])
    assert person["description"] == softbio.analyze(CROP)[0].description
    with urlopen(f"{address}/gradio_api/openapi.json") as schema:
        assert any("predict" in path for path in json.load(schema)["paths"])


def test_api_omits_judgements(client):
    (person,) = client.predict(handle_file(PORTRAIT), api_name="/predict")
    attributes_by_model = {
        model["name"]: model["attributes"] for model in client.predict(api_name="/models")
    }
    assert (
        list(person["results"]["celeba-resnet18"]["attributes"])
        == attributes_by_model["celeba-resnet18"]
    )
    assert "Attractive" not in attributes_by_model["celeba-resnet18"]
    with pytest.raises(TypeError, match="judgements"):
        client.predict(handle_file(PORTRAIT), judgements=True, api_name="/predict")
    with pytest.raises(AppError, match="no attribute 'Attractive'"):
        client.predict(handle_file(PORTRAIT), attribute="Attractive", api_name="/explain")
