"""The exception for invalid user input, and helpers for its messages."""

from collections.abc import Iterable


class InputError(Exception):
    """Invalid user input. The message names the file or setting, and the remedy."""


def format_list(items: Iterable[str], limit: int = 50) -> str:
    """Format at most `limit` items as indented lines, and count the rest."""
    lines = list(items)
    if len(lines) > limit:
        lines[limit:] = [f"and {len(lines) - limit} more"]
    return "".join(f"\n  {line}" for line in lines)


def format_names(names: Iterable[str], limit: int = 6) -> str:
    """Format at most `limit` sorted names on one line, and count the rest."""
    sorted_names = sorted(names)
    more = f" and {len(sorted_names) - limit} more" if len(sorted_names) > limit else ""
    return ", ".join(sorted_names[:limit]) + more


class ErrorCollector(list[str]):
    """`with errors:` records an InputError and continues, so that all are reported together."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, InputError):
            self.append(str(error))
        return isinstance(error, InputError)

    def raise_if_any(self, summary: str) -> None:
        if self:
            raise InputError(
                self[0] if len(self) == 1 else f"{len(self)} {summary}:{format_list(self)}"
            )
