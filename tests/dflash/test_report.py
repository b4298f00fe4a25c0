"""The HTML report, read as a browser would parse it."""

import errno
import os
import re
import signal
import threading
import tracemalloc
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

from dflash_reference import train
from dflash_reference._base.errors import WriteError
from dflash_reference._base.heartbeat import wait_until
from dflash_reference._base.metrics import Answer, Decoded
from dflash_reference._commands import reports
from dflash_reference._concurrency import threads
from dflash_reference._concurrency.watchdog import Watchdog
from dflash_reference._report import axes
from dflash_reference._report.history import History
from dflash_reference._report.page import write_report

from .runs import resume
from .tiny import make_tokenizer, read_metrics, write_rows

TOKENIZER = make_tokenizer()  # a token is a byte
HOSTILE = "</script></style></div><img src=x onerror=alert(1)> \"'&amp; {{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._tree, self._open = TreeBuilder(), []
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)
        self.root = self._tree.close()

    def handle_starttag(self, tag, attributes):
        self._tree.start(tag, dict(attributes))
        self._open.append(tag)
        if tag == "meta":
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag
        self._tree.end(tag)

    def handle_data(self, data):
        self._tree.data(data)

    def __getitem__(self, name):
        return self.root.find(f".//*[@id='{name}']")

    def text(self, name):
        return "".join(self[name].itertext())

    @property
    def figures(self):
        return {card[0].text: card[1].text for card in self.root.iterfind(".//dl/div")}

    @property
    def pieces(self):
        return [("".join(piece.itertext()), piece.tag == "mark") for piece in self["answer"]]

    def dots(self, chart, style):
        """Each dot's step and value, read off the axes' labels."""

        def read(dot, axis):
            ticks = self[chart].findall(f".//text[@class='{axis}']")
            (start, low), (end, high) = [
                (float(tick.get(axis)[:-1]), float(tick.text.replace("k", "e3").rstrip("%")))
                for tick in (ticks[0], ticks[-1])
            ]
            place = float(dot.get(f"c{axis}")[:-1])
            return low + (high - low) * (place - start) / (end - start)

        dots = self[chart].iterfind(f".//circle[@class='{style}']")
        return {round(read(dot, "x")): read(dot, "y") for dot in dots}


def answer(prompt, text, *yields):
    tokens = iter(TOKENIZER.encode(text))
    rounds = [[next(tokens) for _ in range(count)] for count in yields]
    return Answer(TOKENIZER.encode(prompt), rounds + [[token] for token in tokens])


@pytest.fixture
def report(tmp_path):
    def report(*answers, metrics=None, facts=None, about="some prompts", tokenizer=TOKENIZER):
        if isinstance(metrics, list):
            metrics = write_rows(tmp_path / "metrics.jsonl", metrics)
        path, decoded = tmp_path / "report.html", Decoded(4, about, list(answers))
        write_report(path, decoded, tokenizer=tokenizer, facts=facts or {}, metrics=metrics)
        return Page(path)

    return report


def test_acceptance_figures_and_a_typical_sample(report):
    best, typical = answer("1", "abcdefghi", 1, 4, 4), answer("2", "abcdef", 1, 3, 2)
    page = report(best, typical, answer("3", "abc"))
    assert page.figures == {
        "Acceptance length": "2.50",
        "First draft accepted": "67%",
        "Range over prompts": "1.00\N{EN DASH}4.00",
        "New tokens": "18",
    }
    assert [bar.get("height") for bar in page.root.iter("rect")] == ["66.67%", "50.0%", "33.33%"]
    assert page.text("prompt") == "2"
    assert page.pieces == [("a", False), ("bc", True), ("d", False), ("e", True), ("f", False)]


def test_characters_and_whitespace_survive_colouring(report):
    page = report(answer("\n q\n", "a日e\u0301\n\n\t x\0\r\u202e<end>", 1, 2, 4, 4, 3))
    assert page.text("prompt") == "\n q\n"
    assert page.pieces == [
        ("a", False),
        ("日e\u0301", True),
        ("\n\n\t", True),
        (" ", False),
        ("x\\x00", True),
        ("\\r\\u202e<end>", False),
    ]


def test_a_long_sample_says_what_it_leaves_out(report):
    page = report(answer("p" * 410, "a" * 321))
    assert (len(page.text("prompt")), len(page.text("answer"))) == (400, 301)
    assert "first 10 tokens" in page.text("sample")
    assert "last 20 tokens" in page.text("sample")


def test_text_is_escaped_and_nothing_is_fetched(report, tmp_path):
    rows = [{"step": 1, "loss": 1.0, "bottleneck": HOSTILE, "queue_fill": HOSTILE}]
    facts = {HOSTILE: HOSTILE, "Folder": os.fsdecode(b"\xff")}
    page = report(answer(HOSTILE, HOSTILE, 1, 4, 4), metrics=rows, facts=facts, about=HOSTILE)
    assert page.text("prompt") == page.text("answer") == HOSTILE
    assert [each.text for each in page.root.find(".//header/dl")][:2] == [HOSTILE, HOSTILE]
    assert f"Measured on {HOSTILE}." in page.text("acceptance")
    for element in page.root.iter():
        assert element.tag not in ("script", "img", "link", "iframe", "object")
        assert not [name for name in element.attrib if re.match("on|src|.*href", name)]
    assert not re.search(r"url\(|@import|://", page.source)
    assert HOSTILE in report(metrics=tmp_path / HOSTILE).text("training")


def test_curves_show_the_recorded_values(report):
    columns = {
        "step": [1, 2, 3],
        "loss": [7.5, 3.25, 2.0],
        "queue_fill": [0, 0.3, 1],
        "tokens": [600] * 3,
        "tokens_per_second": [100, 600, 600],
        "target_tokens_per_second": [700, None, 1200],
        "drafter_tokens_per_second": [800, 850, 900],
        "acceptance_length": [None, 1.5, 2.25],
    }
    rows = zip(*columns.values(), strict=True)
    page = report(metrics=[dict(zip(columns, row, strict=True)) for row in rows])
    for chart, style, expected in [
        ("loss", "first", {1: 7.5, 2: 3.25, 3: 2}),
        ("queue", "first", {1: 0, 2: 30, 3: 100}),
        ("throughput", "first", {1: 100, 2: 600, 3: 600}),
        ("throughput", "target", {1: 700, 3: 1200}),
        ("throughput", "drafter", {1: 800, 2: 850, 3: 900}),
        ("validation", "accepted", {2: 1.5, 3: 2.25}),
    ]:
        assert page.dots(chart, style) == pytest.approx(expected, rel=1e-3)
    paths = page["throughput"].findall(".//div//path[@class='line target']")
    assert [path.get("d").count("M") for path in paths] == [2]  # no line across the gap
    assert page.figures["Throughput"] == "225"  # 1800 tokens in 8 s, and not the rates' mean


def test_a_long_run_is_reduced_in_bounded_memory(report, tmp_path):
    rows = [{"step": step, "loss": 900 if step == 77 else 2} for step in range(1, 10_001)]
    page = report(metrics=rows)
    assert len(page.source) < 30_000
    assert "mean of every 64 steps" in page.text("loss")
    assert "reaches 900" in page.text("loss")

    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(bytes(2**22))
    tracemalloc.start()
    history = History(tmp_path / "metrics.jsonl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    assert history.curves["loss"].mean == pytest.approx(2.0898)
    assert history.notes == ["Lines of metrics.jsonl that are cut off or damaged: 1."]


@pytest.mark.parametrize(
    ("content", "loss", "said"),
    [
        (None, None, "No such file"),
        (b"", None, "holds no steps"),
        (b'{"step": 1, "loss": 0}\n', "0.000", "No step was validated"),
        (b'\xef\xbb\xbf{"step": 1, "loss": 2}\r\n\r\n{"step": 2, "lo', "2.000", "damaged: 1."),
        (b'[1]\n\xff\n{"step": "x"}\n{"step": 5, "loss": 2}', "2.000", "has 1 of 5 steps"),
        (b'{"step": 1, "loss": null, "tokens_per_second": 0}', None, "No step recorded a loss"),
        (b'{"step": 1, "loss": NaN}\n{"step": 2, "loss": -Infinity}', None, "left out: 2."),
    ],
)
def test_flawed_metrics_are_named(report, tmp_path, content, loss, said):
    if content is not None:
        (tmp_path / "m.jsonl").write_bytes(content)
    page = report(metrics=tmp_path / "m.jsonl")
    assert said in page.text("training")
    assert page.figures.get("Last loss") == loss
    assert not re.search(r"\b(nan|inf|None)\b", page.source)


def test_a_trial_without_a_pass_claims_no_figure(report):
    page = report(answer("q", "<end>"))
    assert not page.figures
    assert "No draft was verified" in page.text("positions")
    assert "No metrics.jsonl" in page.text("training")


def test_axes_hold_their_values_between_a_few_distinct_ticks():
    for size in (1e-7, 0.03, 1, 7.4, 999, 3e9):
        for ratio in (1, 1.0001, 1.002, 1.3, 50, 1e6):
            scales = [axes.linear] + [axes.logarithmic] * (ratio > 10)
            for axis in (scale(size, size * ratio) for scale in scales):
                assert -1e-6 <= axis.place(size) <= axis.place(size * ratio) <= 100 + 1e-6
                assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7
    assert " ".join(axes.steps(1_000_000).ticks.values()) == "0 200k 400k 600k 800k 1M"


def test_a_failed_write_leaves_the_old_page(report, tmp_path, monkeypatch):
    def fail(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    old = report().source
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(WriteError, match=r"report\.html: No space.*free some space"):
        report(answer("q", "new"))
    assert [path.read_text(encoding="utf-8") for path in tmp_path.iterdir()] == [old]


@pytest.fixture
def short_run(configure):
    settings = {"steps": 2, "report": True, "validation_tokens": 4, "tensorboard": False}
    return lambda *kind, **changes: configure(*kind, **{**settings, **changes})


def test_a_run_without_validation_admits_to_flattery(short_run, caplog):
    caplog.set_level("INFO")
    train(config := short_run())
    page = Page(path := config.out / "report.html")
    assert f"The report is in {path}" in caplog.text
    assert "trained on these prompts" in page.text("acceptance")
    assert re.fullmatch(r"<start>u\nCount \d+<end>\n<start>a\n", page.text("prompt"))
    losses = {row["step"]: row["loss"] for row in read_metrics(config.out)}
    assert page.dots("loss", "first") == pytest.approx(losses, rel=1e-3)

    resume(config, steps=3, report=False)
    assert not path.exists()  # it was another drafter's


def test_plain_text_gives_prompts_that_fit_the_targets_positions(short_run, tmp_path):
    data = write_rows(tmp_path / "text.jsonl", [{"text": "ab" * 100}])
    train(config := short_run("gpt2", data=data, validation_tokens=64))
    page = Page(config.out / "report.html")
    assert page.text("prompt") == "ab" * 24
    assert page.figures["New tokens"] == "48"


@pytest.mark.parametrize("fault", ["error", "stall"])
def test_a_failing_report_does_not_fail_the_run(short_run, monkeypatch, caplog, fault):
    released = threading.Event()

    def fail(*_, **__):
        if fault == "stall":
            released.wait(60)
        raise RuntimeError("out of memory")

    watchdog = Watchdog(0.05 * (fault == "stall"))
    monkeypatch.setattr(reports, "Watchdog", lambda _seconds: watchdog)
    monkeypatch.setattr(reports, "_write_run_report", fail)
    monkeypatch.setattr(threads, "_JOIN_TIMEOUT_SECONDS", 0)
    drafter = train(short_run(steps=0))
    released.set()
    assert (drafter / "model.safetensors").exists()
    cause = {"error": "out of memory", "stall": "report stalled"}[fault]
    assert re.search(f"No report was made: {cause}.*eval --report", caplog.text)


def test_ctrl_c_stops_the_report(short_run, monkeypatch):
    def interrupt(_job):
        os.kill(os.getpid(), signal.SIGINT)
        wait_until(threading.Event().wait)

    monkeypatch.setattr(reports, "_write_run_report", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(config := short_run(steps=0))
    assert f"{config.out / 'drafter'} is whole" in caught.value.__notes__[0]
    assert "report" not in [thread.name for thread in threading.enumerate()]
