"""Fills the token store that a run trains on, from the cache or else from the rows."""

import importlib.metadata
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from .._base.disk_cache import hash_code, hash_files, key_of
from .._base.errors import one_line
from .._data.counts import Counts
from .._data.mixing import tokenize_datasets
from .._data.origins import Origins
from .._data.sources import Source
from .._data.token_entry import dump_store, load_store
from .._data.token_store import TokenStore
from .._target.info import TargetInfo

_log = logging.getLogger(__name__)

_LIBRARIES = ("transformers", "tokenizers", "jinja2")
_TIME_DIRECTIVE = re.compile(r"(?<!{)%[-_0^#:]?[A-Za-z]")  # such as %d, and not Jinja's {%if


def tokenize_to_store(
    data: Source, target: TargetInfo, max_length: int, scratch: Path | None = None
) -> TokenStore:
    samples = _through_cache(data, target, max_length, scratch)
    _log.info("Data: %s", samples.counts.summary())
    for line in samples.counts.reasons():
        _log.warning("  %s", line)
    return samples


def _through_cache(
    data: Source, target: TargetInfo, max_length: int, scratch: Path | None
) -> TokenStore:
    cache, vocab_size = data.cache, target.config.vocab_size
    if cache and not data.fingerprint:
        _log.info("The data is no file on a disk, so its tokens are not cached")
    if not (cache and data.fingerprint and (tokenizer := _hash_tokenizer(target.tokenizer))):
        return _tokenize(data, target, max_length, scratch)

    versions, date = list(map(importlib.metadata.version, _LIBRARIES)), _date_in(target.tokenizer)
    settings = target.chat.thinking, max_length, vocab_size
    key = key_of(data.fingerprint, tokenizer, date, settings, versions, hash_code("_target/*.py"))
    if samples := cache.read(key, lambda file: load_store(file, data, vocab_size, scratch)):
        _log.info("The tokens come from the cache in %s", cache.folder)
        return samples
    samples = _tokenize(data, target, max_length, scratch)
    if (data.hash_content(), _date_in(target.tokenizer)) != (data.fingerprint, date):
        _log.warning("The data or the template's date changed meanwhile, so no tokens are cached.")
    elif cache.write(key, *dump_store(samples, data)):
        until = ", until the date that the chat template writes changes" if date else ""
        _log.info("The tokens are cached in %s%s", cache.folder, until)
    return samples


def _tokenize(
    data: Source, target: TargetInfo, max_length: int, scratch: Path | None
) -> TokenStore:
    counts, origins = Counts(data.skip_malformed), Origins(data.dataset_names, data.part_names)
    placed = tokenize_datasets(data, target.chat, max_length, counts, origins)
    samples = TokenStore((each for _, each in placed), counts, target.config.vocab_size, scratch)
    samples.origins = origins
    return samples


def _hash_tokenizer(tokenizer: Any) -> object:
    """Hash the files that a tokenizer saves: its model, settings, chat templates and own code."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return [path.name for path in files], hash_files(files)
    except Exception as error:  # a tokenizer may come with code of its own
        _log.warning("No tokens are cached, as the tokenizer cannot be saved: %s.", one_line(error))
        return None


def _date_in(tokenizer: Any) -> str:
    """Return the parts of the present date and time that the chat template can write."""
    if "strftime_now" not in (template := str(tokenizer.chat_template)):
        return ""
    parts = " ".join(_TIME_DIRECTIVE.findall(template))
    date: str = tokenizer.apply_chat_template(
        [{}], chat_template="{{ strftime_now(parts) }}", parts=parts, tokenize=False
    )
    return date
