"""The one refitted model of a `view` server, which a worker thread computes for all its pages."""

import dataclasses
import functools
import itertools
import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bach_jax.core.errors import InputError
from bach_jax.workflows.prediction_records import ModelRecord, SlideRecord
from bach_jax.workflows.slide_corrections import CorrectedSlide, SlideCorrections

if TYPE_CHECKING:
    from bach_jax.workflows.slide_refitter import RefitResult, SlideRefitter

_MAX_CACHED_MAPS = 16


@dataclasses.dataclass
class _Model:
    result: RefitResult
    slides: Sequence[CorrectedSlide]
    version: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    maps: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # by page key
    saved_path: Path | None = None


class RefitSession:
    """Only the worker uses the refitter, and replaces `_model`. Requests never wait for it."""

    def __init__(
        self, directory: Path, corrections: SlideCorrections, run_path: Path | None = None
    ) -> None:
        """`run_path` overrides the path that `predict` recorded."""
        self._directory, self._corrections, self._run_path = directory, corrections, run_path
        self._executor = ThreadPoolExecutor(1, "refit")
        self._submit_lock, self._save_lock = threading.RLock(), threading.Lock()
        self._last_job: Future[None] | None = None
        self._last_refit_job: Future[None] | None = None
        self._refitter: SlideRefitter | None = None
        self._model: _Model | None = None
        self._errors: dict[str, str] = {}  # by page key
        self._active_key = self._task = ""
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown(cancel_futures=True)

    def check_can_refit(self) -> None:
        ModelRecord.read(self._directory).open_run(self._run_path)

    def prepare(self, record: SlideRecord) -> None:
        """Loads what a refit on this page needs. Opening another slide cancels that."""
        self._submit(self._prepare_slide, record)

    def request_refit(self, record: SlideRecord) -> None:
        with self._submit_lock:
            self._last_refit_job = self._submit(self._refit_model, record)

    def get_status(self, record: SlideRecord, page_version: str) -> dict[str, Any]:
        """Includes the refitted map if it is ready, and the page has another version."""
        with self._submit_lock:
            is_busy, is_refitting = map(_is_pending, (self._last_job, self._last_refit_job))
            model, error = self._model, self._errors.get(record.key)
            needs_map = bool(model and model.version != page_version)
            results = model.maps.get(record.key) if model and needs_map else None
            if (lacks_map := needs_map and not (results or error)) and not is_busy:
                self.prepare(record)
        digests = _list_digests(self._corrections.list_corrected_slides())
        status = {
            "isBusy": is_busy or lacks_map,
            "isUpdating": is_refitting or lacks_map,
            "isStale": digests != _list_digests(model.slides if model else []),
            "task": self._task,
            "error": error,
        }
        return status | _describe_model(model) | {"results": results} if model else status

    def save_model(self, version: object) -> Path:
        """Writes the model that a page shows to a new directory, and returns that."""
        with self._save_lock:
            if not (model := self._model) or model.version != version:
                raise InputError("The model has changed in another tab. Look at the new map first.")
            if not model.saved_path:
                paths = (self._directory / f"refit-{number}" for number in itertools.count(1))
                path = next(path for path in paths if not path.exists(follow_symlinks=False))
                model.result.save(path)
                model.saved_path = path
            return model.saved_path

    def _submit(self, job: Callable[[SlideRecord], None], record: SlideRecord) -> Future[None]:
        with self._submit_lock:
            self._active_key = record.key
            self._last_job = self._executor.submit(self._run_job, job, record)
            return self._last_job

    def _run_job(self, job: Callable[[SlideRecord], None], record: SlideRecord) -> None:
        self._errors.pop(record.key, None)
        try:
            job(record)
        except CancelledError:
            pass
        except (InputError, OSError) as error:
            self._errors[record.key] = str(error)
        except Exception as error:
            logging.getLogger(__name__).exception("Refitting for %s failed.", record.path)
            self._errors[record.key] = f"Refitting failed with {error!r}. See the terminal."
        finally:
            self._task = ""

    def _report_task(self, task: str, cancellable_key: str | None = None) -> None:
        if self._is_closed or cancellable_key not in (None, self._active_key):
            raise CancelledError
        self._task = task

    def _prepare_slide(self, record: SlideRecord) -> None:
        report = functools.partial(self._report_task, cancellable_key=record.key)
        refitter = self._load_refitter(report)
        if self._model:
            self._map_slide(self._model, record, report)
        refitter.prepare(record, self._corrections.list_corrected_slides(), report)

    def _refit_model(self, record: SlideRecord) -> None:
        refitter, model = self._load_refitter(self._report_task), None
        if slides := self._corrections.list_corrected_slides():
            model = _Model(refitter.refit(record, slides, self._report_task), slides)
            self._map_slide(model, record, self._report_task)
        self._model = model
        self._errors.clear()

    def _map_slide(self, model: _Model, record: SlideRecord, report: Callable[[str], None]) -> None:
        if record.key not in model.maps:
            results = self._load_refitter(report).map_slide(model.result, record, report)
            recent = list(model.maps.items())[1 - _MAX_CACHED_MAPS :]
            model.maps = dict([*recent, (record.key, results)])

    def _load_refitter(self, report: Callable[[str], None]) -> SlideRefitter:
        record = ModelRecord.read(self._directory)
        if not self._refitter or self._refitter.record != record:  # `predict` may have run again
            report("Loading the model…")
            from bach_jax.workflows.slide_refitter import SlideRefitter

            self._refitter, self._model = SlideRefitter(record, self._run_path), None
        return self._refitter


def _is_pending(job: Future[None] | None) -> bool:
    return job is not None and not job.done()


def _list_digests(slides: Sequence[CorrectedSlide]) -> list[tuple[str, str]]:
    return sorted((slide.record.key, slide.digest) for slide in slides)


def _describe_model(model: _Model) -> dict[str, Any]:
    regions = {(x.path, id_) for x in model.slides for id_, item in x.regions.items() if item.label}
    return {
        "version": model.version,
        "regionCount": len(regions),
        "slideCount": len({slide.path for slide in model.slides}),
        "annotationFiles": model.result.annotation_files,
        "ignoredLabels": model.result.ignored_labels,
        "savedPath": model.saved_path and str(model.saved_path),
    }
