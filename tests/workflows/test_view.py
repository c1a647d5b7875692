"""`bach-jax view` serves the correct pixels, and only the results and their inputs."""

import contextlib
import http.client
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.parse

import numpy as np
import openslide
import pytest
from PIL import Image
from support import generated_images, slides
from support.browser import LESION, create_stained_image, predict_with_detector

from bach_jax.core.errors import InputError
from bach_jax.reports import deep_zoom
from bach_jax.reports.deep_zoom import TILE_SIZE, DeepZoom
from bach_jax.reports.page_files import LINKS_FILE, read_input_files
from bach_jax.workflows.view import serve_directory


def send_request(base_url, path, method="GET", **headers):
    """Append `path` to `base_url` without normalizing it."""
    url = urllib.parse.urlsplit(base_url)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", url.port)) as connection:
        connection.request(method, url.path.rstrip("/") + path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read(), response.headers


def get_page_key(output_directory, name):
    return next(
        key for key, file in read_input_files(output_directory).items() if file.path.name == name
    )


@pytest.fixture
def output_directory(run, tmp_path):
    slides.write_svs(tmp_path / "in/a.svs", create_stained_image(LESION))
    generated_images.save_image(tmp_path / "in/b.tif", slides.draw_section()[:400, :1300])
    return predict_with_detector(run, [tmp_path / "in"], tmp_path / "out")


def create_textured_image(height, width):
    """Smooth enough for resampling filters to agree, but sensitive to a shift of a few pixels."""
    coarse = np.random.default_rng(0).integers(0, 256, (height // 32, width // 32, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def assert_tiles_match(path, pixels):
    tiles, image = DeepZoom(path), Image.fromarray(pixels)
    for reduction in range(4):
        expected = np.asarray(image.reduce(2**reduction)).astype(int)
        rows, columns = (range(-(-size // TILE_SIZE)) for size in expected.shape[:2])
        level = tiles.level_count - 1 - reduction
        actual = np.vstack(
            [np.hstack([tiles.get_tile(level, x, y) for x in columns]) for y in rows]
        )
        error = np.abs(actual[: len(expected), : expected.shape[1]] - expected).mean()
        assert error == 0 if reduction == 0 else error < 3
        assert (actual[len(expected) :] == 255).all() and (
            actual[:, expected.shape[1] :] == 255
        ).all()


def write_dicom(path, pixels):
    slides.write_dicom(path.parent, pixels)
    return path.parent / "IM0000"


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.svs", slides.write_svs),
        ("a.svs", lambda path, pixels: slides.write_svs(path, pixels, factors=(1,))),
        ("a.tif", slides.write_generic_tiff),
        ("a.tif", lambda path, pixels: slides.write_generic_tiff(path, pixels, compression="zstd")),
        ("a.ome.tif", slides.write_ome),
        ("a.ome.tif", lambda path, pixels: slides.write_ome(path, pixels, planar=True)),
        ("a", write_dicom),
    ],
)
def test_tiles_match_the_slide_in_every_format(tmp_path, name, write):
    pixels = create_textured_image(768, 1280)
    assert_tiles_match(write(tmp_path / name, pixels), pixels)


def test_tile_coordinates_start_at_the_scanned_area(tmp_path, monkeypatch):
    stated, pixels = openslide.OpenSlide.properties.fget, create_textured_image(704, 1088)
    bounds = {"x": "400", "y": "240", "width": "1088", "height": "704"}
    bounds = {f"openslide.bounds-{key}": value for key, value in bounds.items()}
    monkeypatch.setattr("bach_jax.io.slide_files._TIFFFILE_VENDORS", ())  # use OpenSlide
    monkeypatch.setattr(
        openslide.OpenSlide, "properties", property(lambda s: {**stated(s), **bounds})
    )
    padded = np.pad(pixels, ((240, 40), (400, 40), (0, 0)))
    assert_tiles_match(slides.write_svs(tmp_path / "a.svs", padded), pixels)


@pytest.mark.parametrize("seed", range(8))
def test_every_tile_of_an_odd_sized_slide_can_be_read(tmp_path, seed):
    rng = np.random.default_rng(seed)
    width, height = (TILE_SIZE * rng.integers(2, 5, 2) + rng.integers(-3, 4, 2)).tolist()
    pixels = np.full((height, width, 3), 100, np.uint8)
    tiles = DeepZoom(slides.write_svs(tmp_path / "a.svs", pixels, factors=(1, 3, 8)))
    for reduction in range(tiles.level_count):
        for row, column in np.ndindex(
            -(-height // (TILE_SIZE << reduction)),
            -(-width // (TILE_SIZE << reduction)),
        ):
            assert (
                tiles.get_tile(tiles.level_count - 1 - reduction, column, row).getpixel((0, 0))
                == (100,) * 3
            )


def test_tile_above_the_read_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(deep_zoom, "_MAX_READ_SIZE", TILE_SIZE)
    tiles = DeepZoom(
        slides.write_svs(tmp_path / "a.svs", np.full((512, 4096, 3), 100, np.uint8), factors=(1,))
    )
    # Level 0 can be reduced by up to 8 while it is decoded.
    assert tiles.get_tile(tiles.level_count - 4, 0, 0).size == (TILE_SIZE, TILE_SIZE)
    with pytest.raises(ValueError, match="no pyramid level"):
        tiles.get_tile(tiles.level_count - 5, 0, 0)


def test_only_results_and_their_inputs_are_served(output_directory, tmp_path):
    slide, image = get_page_key(output_directory, "a.svs"), get_page_key(output_directory, "b.tif")
    for path in (
        tmp_path / "secret.txt",
        output_directory / "notes.txt",
        output_directory / ".pages/notes.jpg",
    ):
        path.write_text("secret")
    for link in ("link.html", ".pages/0123456789abcdef.js"):
        (output_directory / link).symlink_to(tmp_path / "secret.txt")
    # Replace two outputs: with a symlink to a file of the same size, and with a user's file.
    (output_directory / "private.csv").write_bytes((output_directory / "a.tiles.csv").read_bytes())
    (output_directory / "a.tiles.csv").unlink()
    (output_directory / "a.tiles.csv").symlink_to(output_directory / "private.csv")
    (output_directory / "a.geojson").write_text("secret")

    with serve_directory(output_directory) as server:
        url, port = server.url, server.effective_port
        assert server.socket.getsockname()[0] == "127.0.0.1"
        for name in ("index.html", "a.html", "predictions.csv", f".pages/{image}.small.jpg"):
            assert send_request(url, f"/{name}")[:2] == (
                200,
                (output_directory / name).read_bytes(),
            )
        assert send_request(url, "/")[2]["Cross-Origin-Resource-Policy"] == "same-origin"
        assert Image.open(io.BytesIO(send_request(url, f"/.pages/{image}/image.jpg")[1])).size == (
            1300,
            400,
        )
        assert json.loads(send_request(url, f"/.pages/{slide}/slide.json")[1])["levels"] == 12
        assert send_request(url, f"/.pages/{slide}/11/5_3.jpg")[0] == 200

        for path in (
            *("/notes.txt", "/link.html", "/a.tiles.csv", "/a.geojson", "/.lock", "/.pages/"),
            *("/.written-by-predict.jsonl", "/.pages/originals.json", "/.pages/notes.jpg"),
            *("/.pages/0123456789abcdef.js", "/.pages/../notes.txt", "/../secret.txt"),
            *("/%2e%2e/secret.txt", "/..%2fsecret.txt", "/../in/a.svs", "/a.html%00"),
            f"/%2f{tmp_path.as_posix()[1:]}/secret.txt",
            *(f"/.pages/{slide}/{tile}.jpg" for tile in ("12/0_0", "11/6_0", "11/-1_0")),
            *(f"/.pages/{image}/slide.json", "/.pages/0123456789abcdef/image.jpg"),
        ):
            status, body, _ = send_request(url, path)
            assert status in (404, 308) and b"secret" not in body, path
        assert send_request(url, f"/.pages/{slide}/image.jpg")[0] == 404
        assert send_request(url, "/index.html", "PUT")[0] == 405
        assert send_request(url, "/", Host=f"localhost:{port}")[0] == 200
        for host in ("other.example", f"127.0.0.1.example:{port}", ""):
            for path in ("/", f"/.pages/{slide}/11/0_0.jpg"):
                assert send_request(url, path, Host=host)[0] == 400


def test_every_route_requires_the_token_of_its_own_server(output_directory):
    slide, image = get_page_key(output_directory, "a.svs"), get_page_key(output_directory, "b.tif")
    paths = ["/", "/predictions.csv", f"/.pages/{LINKS_FILE}", f"/.pages/{image}/image.jpg"]
    paths += [f"/.pages/{slide}/slide.json", f"/.pages/{slide}/11/0_0.jpg"]
    with (
        serve_directory(output_directory) as server,
        serve_directory(output_directory) as other_server,
    ):
        origin, token, _ = server.url.rsplit("/", 2)
        other_token = other_server.url.split("/")[-2]
        for path in paths:
            for url in (server.url, other_server.url):
                status, _, headers = send_request(url, path)
                assert (status, headers["Referrer-Policy"]) == (200, "no-referrer")
                assert "Set-Cookie" not in headers
            for prefix in ("", other_token, token[:-1], f"{token}0", "%C3%A9"):
                status, body, headers = send_request(f"{origin}/{prefix}", path)
                assert status == 403 and token not in f"{body}{headers}"
        assert send_request(server.url, "")[2]["Location"] == server.url


def test_a_moved_or_changed_slide_is_refused_until_it_is_predicted_again(
    run, output_directory, tmp_path
):
    path, tile = (
        tmp_path / "in/a.svs",
        f"/.pages/{get_page_key(output_directory, 'a.svs')}/11/0_0.jpg",
    )
    with serve_directory(output_directory) as server:
        url = server.url
        assert send_request(url, tile)[0] == 200
        path.rename(tmp_path / "moved.svs")
        status, message, _ = send_request(url, tile)
        assert status == 409 and b"a.svs has been moved" in message
        (tmp_path / "moved.svs").rename(path)
        assert send_request(url, tile)[0] == 200

        slides.write_svs(path, create_stained_image())
        status, message, _ = send_request(url, tile)
        assert status == 409 and b"a.svs has changed" in message
        predict_with_detector(
            run,
            [path, slides.write_svs(tmp_path / "c.svs", create_stained_image())],
            output_directory,
        )
        assert send_request(url, tile)[0] == 404
        assert (
            send_request(url, f"/.pages/{get_page_key(output_directory, 'a.svs')}/11/0_0.jpg")[0]
            == 200
        )
        assert send_request(url, "/c.html")[0] == 200


def start_and_stop_server(directory, port=0):
    with serve_directory(directory, port):
        pass


def test_invalid_directory_or_port_raises_input_error(output_directory, tmp_path):
    with pytest.raises(InputError, match="not a directory"):
        start_and_stop_server(output_directory / "index.html")
    with pytest.raises(InputError, match=r"no index\.html from `bach-jax predict`"):
        start_and_stop_server(
            shutil.copytree(
                output_directory, tmp_path / "bare", ignore=shutil.ignore_patterns(".*")
            )
        )
    with pytest.raises(InputError, match="--port 70000"):
        start_and_stop_server(output_directory, 70_000)
    with (
        serve_directory(output_directory) as server,
        pytest.raises(InputError, match="cannot be used"),
    ):
        start_and_stop_server(output_directory, int(server.effective_port))
    (output_directory / ".pages/originals.json").write_text("[")
    with pytest.raises(InputError, match="damaged"):
        start_and_stop_server(output_directory)


def test_command_prints_its_url_and_exits_cleanly(predicted_slide):
    command = [sys.executable, "-m", "bach_jax", "view", predicted_slide[1]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            (url,) = re.findall(r"http://127\.0\.0\.1:\d+/\w{48}/", process.stdout.readline())
            assert b"a.svs" in send_request(url, "/")[1]
        finally:
            os.kill(process.pid, signal.SIGTERM)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
