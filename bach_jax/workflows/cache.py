"""`bach-jax cache`: shows or clears the disk cache."""

import collections

from bach_jax.core.cache.eviction import MAX_UNUSED_DAYS, evict_items, get_size_limit, list_items
from bach_jax.core.cache.layout import SECTIONS, get_cache_root, restrict_permissions


def manage_cache(clear: bool) -> None:
    root, size_limit = get_cache_root(), get_size_limit()
    restrict_permissions(root)
    print(f"Cache: {root}")
    if clear:
        print(f"Deleted {_format_size(sum(item.size for item in evict_items(root, 0)))}.")
    sizes: collections.Counter[str] = collections.Counter()
    for item in list_items(root):
        sizes[item.section.description] += item.size
    if clear and not sizes.total():
        return
    if clear:
        print("Kept, because a running command uses it:")
    for section in SECTIONS:
        if size := sizes[section.description]:
            print(f"  {section.description:<20}{_format_size(size):>12}")
    print(f"  {'total':<20}{_format_size(sizes.total()):>12}")
    if not clear:
        print(
            f"The limit is {size_limit / 1e9:g} GB (BACH_JAX_CACHE_GB). Everything but downloads "
            f"expires after {MAX_UNUSED_DAYS} days without use."
        )


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
