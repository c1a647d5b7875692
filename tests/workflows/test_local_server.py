"""The local server accepts a write only with its token, from its own origin, and up to a size."""

import flask
import pytest

from bach_jax.workflows.local_server import MAX_BODY_BYTES, create_app

ORIGIN = "http://127.0.0.1:8000"


@pytest.fixture
def bodies():
    return []


@pytest.fixture
def client(bodies):
    routes = flask.Blueprint("test", __name__)

    @routes.route("/item", methods=["GET", "POST"])
    def record_body():
        bodies.append(flask.request.get_data())
        return "ok"

    return create_app(routes, "token").test_client()


@pytest.mark.parametrize("headers", [{}, {"Origin": ORIGIN, "Sec-Fetch-Site": "same-origin"}])
def test_write_needs_the_token(client, bodies, headers):
    for path, status in [("/item", 403), ("/other/item", 403), ("/token/item", 200)]:
        assert client.post(ORIGIN + path, data=b"x", headers=headers).status_code == status
    assert bodies == [b"x"]


@pytest.mark.parametrize("method", ["GET", "POST", "OPTIONS"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://127.0.0.1:8001"},
        {"Origin": "http://localhost:8000"},
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"},
    ],
)
def test_other_origin_is_refused_even_with_the_token(client, bodies, method, headers):
    response = client.open(f"{ORIGIN}/token/item", method=method, headers=headers)
    assert response.status_code == 403 and not bodies
    assert "Access-Control-Allow-Origin" not in response.headers


def test_link_from_another_site_opens_but_its_form_is_refused(client):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert client.get(f"{ORIGIN}/token/item", headers=headers).status_code == 200
    assert client.post(f"{ORIGIN}/token/item", headers=headers).status_code == 403


def test_body_over_the_limit_is_refused(client, bodies):
    response = client.post(f"{ORIGIN}/token/item", data=bytes(MAX_BODY_BYTES + 1))
    assert (response.status_code, response.text) == (413, "The request is over 4 MiB.")
    assert not bodies
