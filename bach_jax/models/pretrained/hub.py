"""Downloads single files from Hugging Face. No code from a repository is ever run."""

import re
from pathlib import Path
from typing import NamedTuple

from bach_jax.core.errors import InputError

_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?")


class UnreachableError(InputError):
    """The file is not in the local cache, and the hub is unreachable."""


class Repository(NamedTuple):
    id: str
    revision: str | None = None  # a branch, a tag or a commit

    @classmethod
    def from_string(cls, text: str) -> Repository | None:
        """Parse `owner/name` or `owner/name@revision`. Return None for any other text."""
        match = _ID.fullmatch(text)
        return cls(*match.groups()) if match and ".." not in text else None

    def __str__(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id

    def has_cached(self, name: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.id, name, revision=self.revision), str)

    def fetch_file(self, name: str, remedy: str, refresh: bool = False) -> Path | None:
        """Return the file's path, or None if it does not exist. `remedy` ends any error message.

        Unless `refresh` is set, a cached result is used without a request, so that a run starts
        quickly.
        """
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.id, name, revision=self.revision)
        if cached and not refresh:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.id, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's errors and its HTTP client's share no base class
            raise self._translate_error(error, name, remedy) from error

    def _translate_error(self, error: Exception, name: str, remedy: str) -> InputError:
        from huggingface_hub import errors

        is_unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        # That error's message blames the connection, whatever its cause.
        cause = (error.__cause__ or error) if is_unreachable else error
        reason = " ".join(str(cause).split()) or repr(cause)  # the reason follows the status line
        if isinstance(error, errors.GatedRepoError):
            advice = (
                f"Ask for access at https://huggingface.co/{self.id}, and then run "
                "`hf auth login` or set HF_TOKEN"
            )
        elif is_unreachable:
            revision = f" --revision {self.revision}" if self.revision else ""
            advice = (
                "Check the id, your access (HF_TOKEN) and the connection. For a machine with no "
                f"network, run `hf download {self.id}{revision}` on one that shares its HF_HOME"
            )
        else:
            advice = "Check the id, your access (HF_TOKEN) and the connection"
        error_type = UnreachableError if is_unreachable else InputError
        return error_type(
            f"Cannot fetch {name} of {self} from Hugging Face ({reason}). {advice}, or {remedy}."
        )


def get_commit(cached_path: Path) -> str:
    """Return the commit hash, which names the cache directory of a repository's top-level files."""
    return cached_path.parent.name
