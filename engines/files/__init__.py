"""Walking a tree, digesting files, and writing without losing any. For readers too, so it loads no torch."""

from engines.files.content import cache_folder, content_digests
from engines.files.digests import digest, file_digest
from engines.files.staging import remove, staged, staging_path, unused_path
from engines.files.walking import is_stray, walk
from engines.files.written import Written, replacing

__all__ = [
    "Written", "cache_folder", "content_digests", "digest", "file_digest", "is_stray", "remove", "replacing", "staged",
    "staging_path", "unused_path", "walk",
]  # fmt: skip
