"""Times the update of a map in `bach-jax view`, on a slide with about 100 mm² of tissue.

    python -m benchmarks.corrections RUN --data DIRECTORY

RUN is a run of `quick` or `best`. The slide is a mosaic of the slides in DIRECTORY/regions, and is
predicted first. An update lasts from the request of the button until its map is downloaded.
"""

import csv
import json
import re
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

import psutil

from bach_jax.reports.page_files import read_input_files
from benchmarks import inputs
from benchmarks.jobs.command import COMMAND, run_command
from benchmarks.measurement import create_parser, open_workdir, print_header, print_row

MOSAIC_SHAPE = (6, 5.6)  # in regions of 3.65 mm², of which 83% is tissue
# The class, and the left, top and side length of a square in pixels.
EDITS = [
    ("Invasive", 1000, 1000, 1500),
    ("Normal", 5000, 1000, 1000),
    ("Necrosis", 9000, 1000, 1500),
    ("Benign", 0, 5000, 15000),
]


class Page:
    """Makes the requests of a slide's page."""

    def __init__(self, url: str) -> None:
        self._url, self._version = url, ""

    def request(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    def run_job(self, name: str) -> None:
        if refusal := self.request(name, {}).get("refusal"):
            raise SystemExit(refusal)
        while (status := self.request(f"status?version={self._version}"))["isBusy"]:
            time.sleep(0.15)
        if status["error"]:
            raise SystemExit(status["error"])
        self._version = status.get("version", "")

    def draw_square(self, label: str, left: int, top: int, size: int) -> None:
        ring = [(left + size * x, top + size * y) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))]
        region = {"label": label, "geometry": {"type": "Polygon", "coordinates": [ring]}}
        self.request("regions", {"id": label, "replacement": region})


def time_job(title: str, page: Page, name: str, server: psutil.Process) -> None:
    start, cpu_start = time.perf_counter(), sum(server.cpu_times()[:2])
    page.run_job(name)
    seconds, cpu_seconds = time.perf_counter() - start, sum(server.cpu_times()[:2]) - cpu_start
    gigabytes = server.memory_info().rss / 1e9
    print_row(title, f"{seconds:.1f}", f"{cpu_seconds:.1f}", f"{gigabytes:.1f}")


def time_updates(output_directory: Path) -> None:
    ((key, slide),) = read_input_files(output_directory).items()
    for path in slide.path.parent.glob("*.corrections.geojson"):
        path.unlink()
    with (output_directory / "predictions.csv").open() as file:
        print(f"The slide has {float(next(csv.DictReader(file))['tissue_mm2']):.0f} mm² of tissue.")
    print_header("Step", "Seconds", "Server's CPU seconds", "Server's GB")
    command = [*COMMAND, "view", str(output_directory)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            (url,) = re.findall(r"http://\S+", server.stdout.readline())
            page = Page(f"{url}.corrections/{key}")
            time_job("Opening the page, in the background", page, "open", server)
            for label, left, top, size in EDITS:
                page.draw_square(label, left, top, size)
                area = (size * 0.4667 / 1000) ** 2
                time_job(f"Update after adding {area:.1f} mm² of {label}", page, "update", server)
        finally:
            server.terminate()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--workdir", type=Path, help="keeps the slide and its features")
    args = parser.parse_args()
    with open_workdir(args.workdir) as workdir:
        slide, output_directory = workdir / "mosaic.svs", workdir / f"predicted-{args.run.name}"
        if not slide.exists():
            regions = sorted(args.data.glob("regions/*.svs"))
            inputs.write_region_mosaic(slide, regions, *MOSAIC_SHAPE)
        run_command("predict", args.run, slide, "--out", output_directory)
        time_updates(output_directory)


if __name__ == "__main__":
    main()
