import dataclasses
import datetime
import logging
import os
import shutil
import stat
from unittest import mock

import pytest
from tokenizers import normalizers
from transformers.utils import chat_template_utils

from dflash_reference import InputError, train
from dflash_reference._data import mixing, sources
from dflash_reference._target.info import TargetInfo
from dflash_reference._training import tokens
from dflash_reference._training.resume import fingerprint_data

from .runs import after_each_call, assert_same_result, resume, train_until
from .tiny import CHAT_TEMPLATE, counting_rows, make_tokenizer, write_rows


@pytest.fixture
def passes(monkeypatch):
    """The files or splits whose rows were read."""
    parts = []
    after_each_call(monkeypatch, sources, "_rows", lambda part, _: parts.append(part))
    return parts


def store_for(config):
    data, _ = sources.sources_of(config, sources.token_cache(config))
    data.check()
    info = TargetInfo(config.target, thinking=config.thinking)
    return tokens.tokenize_to_store(data, info, config.max_length or 100)


def contents(store):
    samples = [(each.ids.tolist(), each.supervised.tolist()) for each in store]
    buffers = {name: bytes(buffer) for name, buffer in store.buffers().items()}
    return samples, buffers, fingerprint_data(store.counts)


def test_a_restart_reads_no_row_and_gives_the_same_bits(configure, passes, cache_folder):
    train(plain := configure(token_cache_gib=0))
    assert not list(cache_folder.iterdir())
    config = train_until(configure(), 2)
    passes.clear()
    assert resume(config) == [3, 4, 5, 6]
    assert not passes
    assert_same_result(plain, config)
    private = [cache_folder / "tokens", *cache_folder.glob("tokens/*.cached")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in private] == [0o700, 0o600, 0o600]


def test_moved_data_is_a_hit_with_the_same_messages(configure, tmp_path, passes, caplog):
    caplog.set_level(logging.INFO, "dflash_reference")
    rows = ["a,one two,1", "question,answer,id", f"b,{'long ' * 30},2", "c,,3", ",no prompt,4"]
    (before := tmp_path / "before").mkdir()
    (before / "rows.csv").write_text("\n".join(["question,answer,id", *rows]))
    (before / "notes.txt").touch()
    first = store_for(configure(data=before, skip_malformed=True))
    said = {line for line in caplog.messages if "cache" not in line.replace(str(tmp_path), "")}
    for part in ("Left out", "header more than once", "1 cut", "1 changed", "not used: ['id']"):
        assert any(part in line for line in said)

    caplog.clear()
    passes.clear()
    second = store_for(configure(data=before.rename(tmp_path / "after"), skip_malformed=True))
    assert not passes
    assert contents(second) == contents(first)
    assert said < {line.replace("/after/", "/before/") for line in caplog.messages}
    assert "/before/" not in caplog.text


def test_whatever_decides_the_tokens_is_in_the_key(configure, data, tmp_path):
    def target_with(name, change):
        change(tokenizer := make_tokenizer(template))
        tokenizer.save_pretrained(shutil.copytree(configure().target, tmp_path / name))
        return tmp_path / name

    def lower(tokenizer):
        tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()

    template = "{{ 'quick' if enable_thinking is false }}" + CHAT_TEMPLATE
    table = tmp_path / "rows.csv"
    table.write_bytes(b"question,answer,other\nCount \xa4,one two,three four\n")
    base = configure(target=target_with("base", id), data=table, encoding="cp1252")
    first = contents(store_for(base))
    for changes in [
        {"encoding": "iso8859-15"},
        {"response_column": "other"},
        {"max_length": 22},
        {"thinking": False},
        {"data": [table, table]},
        {"target": target_with("lower", lower)},
        {"target": target_with("template", lambda t: setattr(t, "chat_template", "!" + template))},
    ]:
        config = dataclasses.replace(base, **changes)
        expected = contents(store_for(dataclasses.replace(config, token_cache_gib=0)))
        assert contents(store_for(config)) == expected != first, changes

    times = table.stat()
    table.write_bytes(table.read_bytes().replace(b"one", b"two"))
    os.utime(table, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert contents(store_for(base)) != first


def test_other_code_is_a_miss(configure, passes, monkeypatch):
    store_for(configure())
    for module in (sources, tokens):
        passes.clear()
        monkeypatch.setattr(module, "hash_code", lambda _: ["edited"])
        store_for(configure())
        assert passes


def test_a_skipped_row_is_still_refused_without_the_flag(configure, tmp_path):
    data = write_rows(tmp_path / "bad.jsonl", [*counting_rows(), {"question": "?"}])
    store_for(configure(data=data, skip_malformed=True))
    for _ in range(2):
        with pytest.raises(InputError, match="line 13"):
            store_for(configure(data=data))


def test_a_template_with_the_date_is_a_hit_until_midnight(configure, tmp_path, passes):
    def store_at(day, hour):
        passes.clear()
        with mock.patch.object(chat_template_utils, "datetime") as clock:
            clock.now.return_value = datetime.datetime(2030, 1, day, hour)
            return contents(store_for(configure(target=target)))

    target = shutil.copytree(configure().target, tmp_path / "dated")
    dated = "{%-set form = '%d %b %Y' %}{{ strftime_now(form) }}" + CHAT_TEMPLATE
    make_tokenizer(dated).save_pretrained(target)
    morning = store_at(1, 8)
    assert store_at(1, 20) == morning
    assert not passes
    assert store_at(2, 8) != morning


def test_data_that_changes_while_it_is_read_is_not_cached(configure, data, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        after_each_call(patch, mixing, "tokenize", lambda *_: write_rows(data, counting_rows(3)))
        assert len(store_for(configure())) == 3
    assert "changed meanwhile" in caplog.text
    write_rows(data, counting_rows())
    assert len(store_for(configure())) == 12


def test_a_torn_entry_is_replaced_and_a_run_outlives_the_cache(configure, cache_folder, passes):
    first = contents(store_for(configure()))
    for path in cache_folder.glob("tokens/*.cached"):
        path.write_bytes(path.read_bytes()[:-9])
    assert contents(store_for(configure())) == first
    passes.clear()
    store = store_for(configure())
    assert not passes
    for path in cache_folder.glob("tokens/*.cached"):
        path.write_bytes(b"")
    assert contents(store) == first


def test_a_saved_dataset_is_known_by_its_content(configure, tmp_path, passes):
    import datasets

    config = configure(data=tmp_path / "saved")
    datasets.Dataset.from_list(counting_rows()).save_to_disk(config.data)
    first = contents(store_for(config))
    passes.clear()
    assert contents(store_for(config)) == first
    assert not passes
    (file,) = config.data.glob("*.arrow")
    file.write_bytes(file.read_bytes().replace(b"stop", b"halt"))
    assert contents(store_for(config)) != first


def test_a_pipe_or_an_unusable_folder_goes_uncached(configure, data, cache_folder, caplog):
    reading, writing = os.pipe()
    with open(reading), open(writing, "wb") as pipe:
        pipe.write(data.read_bytes())
        pipe.close()
        assert len(store_for(configure(data=f"/dev/fd/{reading}"))) == 12
    assert not list(cache_folder.iterdir())

    train(configure(cache_dir=data, cache_gib=1, steps=1))
    for kind in ("tokens", "states"):
        assert caplog.text.count(f"Cannot write to the cache in {data / kind}") == 1
