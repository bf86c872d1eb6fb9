import io
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import mlic_fast as mf
from benchmarks.review.servers import running
from mlic_fast.web.api import api_of
from tests.web.common import NAMES

LIMIT = 50_000


@pytest.fixture(scope="module")
def client(learned):
    with TestClient(api_of(mf.load(learned[0]), LIMIT)) as client:
        yield client


@pytest.fixture
def paths(learned):
    return list(mf.read_labels(learned[1]).paths[:12])


def encoded(image, form="PNG"):
    image.save(content := io.BytesIO(), form)
    return content.getvalue()


def assert_same(found, expected):
    assert found.keys() == expected.keys() - {"image"}
    assert found["unfamiliar"] == expected["unfamiliar"]
    assert found["labels"] == pytest.approx(expected["labels"], abs=1e-5)
    assert found.get("where") == expected.get("where")


@pytest.mark.parametrize(
    ("query", "flags"),
    [
        ({}, []),
        ({"top_k": 2, "exclude": "train"}, ["--top-k", 2, "--exclude", "train"]),
        ({"threshold": 0, "where": True}, ["--threshold", 0, "--where"]),
    ],
)
def test_it_answers_as_predict_does(cli, client, learned, paths, query, flags):
    rows = json.loads(cli("predict", learned[0], *paths, "--json", *flags).out)
    assert any(row["labels"] for row in rows)
    for path, row in zip(paths, rows, strict=True):
        for body in ({"content": path.read_bytes()}, {"files": {"any": path.read_bytes()}}):
            assert_same(client.post("/predict", params=query, **body).json(), row)


def test_each_of_many_clients_gets_its_own_answer(client, learned, paths):
    run, bodies = mf.load(learned[0]), [*(path.read_bytes() for path in paths), b"junk", b""] * 5

    def ask(at):
        return client.post("/predict", params={"top_k": 1 + at % 2}, content=bodies[at])

    with ThreadPoolExecutor(8) as pool:
        for at, response in enumerate(pool.map(ask, range(len(bodies)))):
            if len(bodies[at]) < 5:
                assert response.status_code == 400 and f"{len(bodies[at])} bytes" in response.text
            else:
                ((_, tags),) = run.stream(bodies[at], top_k=1 + at % 2, marked=True)
                assert_same(response.json(), tags.as_json())


def test_a_blank_frame_has_no_labels(client):
    response = client.post("/predict?top_k=2", content=encoded(Image.new("RGB", (64, 48))))
    assert response.json() == {"labels": {}, "unfamiliar": True}


PICTURE = encoded(Image.effect_noise((40, 40), 50), "JPEG")


@pytest.mark.parametrize(
    ("request_", "status", "said"),
    [
        ({"content": b"x" * (LIMIT + 1)}, 413, "50,000 bytes"),
        ({"content": iter([b"x" * LIMIT, b"x"])}, 413, "50,000 bytes"),
        ({"files": {"image": b"x" * LIMIT}}, 413, "50,000 bytes"),
        ({"json": {"url": "photo.jpg"}}, 400, "not an image"),
        ({"content": PICTURE[:-200]}, 400, "broken image"),
        ({"content": encoded(Image.new("1", (14_000, 14_000)))}, 400, "limit"),
        ({"files": {"a": PICTURE, "b": PICTURE}}, 400, "one file, and not 2"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"files": {"a": PICTURE}, "data": {"top_k": 1}}, 400, "goes in the query"),
        ({"content": PICTURE, "params": {"only": "cat"}}, 400, "cat"),
        ({"content": PICTURE, "params": {"top_k": 0}}, 422, "top_k"),
        ({"content": PICTURE, "params": {"threshold": "nan"}}, 422, "threshold"),
        ({"content": PICTURE, "params": {"topk": 1}}, 422, "topk"),
    ],
)
def test_a_bad_request_is_told_the_cause(client, request_, status, said):
    response = client.post("/predict", **request_)
    assert response.status_code == status and said in response.text
    assert client.post("/predict", content=PICTURE).status_code == 200


def test_it_describes_itself(client):
    assert sorted(client.get("/health").json()["labels"]) == sorted(NAMES)
    described = client.get("/openapi.json").json()["paths"]
    assert set(described) == {"/health", "/predict"}
    assert "multipart/form-data" in described["/predict"]["post"]["requestBody"]["content"]


def test_the_command_listens_on_loopback_and_stops_cleanly(learned, paths):
    with running("serve", learned[0], "--port", 0) as (process, address):
        assert address.startswith("http://127.0.0.1:")
        response = httpx.post(f"{address}/predict", content=paths[0].read_bytes(), trust_env=False)
        assert response.json()["labels"].keys() == mf.load(learned[0]).predict(paths[0])[0].keys()
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 143


def test_a_port_in_use_is_named(cli, learned):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("serve", learned[0], "--port", taken.getsockname()[1])
    assert outcome.code == 2 and "already in use" in outcome.err
