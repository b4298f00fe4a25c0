"""The doctor's findings, for a terminal."""

import collections
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from .._environment import ALLOW_UNTESTED, SKIP
from .verdict import table

_WIDTH = 100

_STATS = {
    "waits": "{thread} waited {seconds:.3f} s for {holder} ({lock})",
    "restarts": "a compile started again: {reason}",
    "collisions": "{thread} and {other_thread} collided on {state}",
}
_REMEDIES = {
    "untested": "This torch differs from the tested releases, and some patches did not pass their "
    "check on it, so the state that they cover stays shared. Upgrade torch-threadsafe-compile. Or "
    f"run the stress suite with {ALLOW_UNTESTED}=1, and if it passes, set that for your program.",
    "unsupported": "Some patches cannot apply to this torch, so the state that they cover stays "
    "shared. Upgrade torch-threadsafe-compile, or use a torch release that it lists.",
    "skipped": f"{SKIP} leaves patches out, so the state that they cover stays shared.",
}


def render(findings: Mapping[str, Any]) -> str:
    versions = [
        f"{name:<26}{version or 'not installed'}" for name, version in findings["versions"].items()
    ]
    parts = [
        versions,
        _patches(findings["patches"]),
        _probes(findings["probes"]),
        _stats(findings["probes"]),
        # The patches' reasons say what failed, and tracebacks would bury the remedy.
        *([] if "untested" in _states(findings) else _failures(findings["probes"])),
        _conclusion(findings),
    ]
    return "\n\n".join("\n".join(part) for part in parts)


def _states(findings: Mapping[str, Any]) -> set[str]:
    return {patch["state"] for patch in findings["patches"].values()}


def _patches(patches: Mapping[str, Any]) -> Iterator[str]:
    groups = collections.defaultdict(list)
    for name, patch in patches.items():
        groups[patch["state"], patch["reason"]].append(name)
    yield "PATCHES"
    for (state, reason), names in sorted(groups.items()):
        text = ", ".join(names) + (f" ({reason})" if reason else "")
        yield textwrap.fill(text, _WIDTH, initial_indent=f"{state:<13}", subsequent_indent=" " * 13)


def _probes(probes: Mapping[str, Any]) -> Iterator[str]:
    yield table(
        (name, it["stock"]["summary"], it["library"]["summary"]) for name, it in probes.items()
    )


def _stats(probes: Mapping[str, Any]) -> Iterator[str]:
    yield "WAITS, RESTARTS AND COLLISIONS WITH THE LIBRARY, AS stats() GIVES THEM"
    for name, probe in probes.items():
        for kind, rows in (probe["library"]["stats"] or {}).items():
            yield from (f"{name}: {_STATS[kind].format(**row)} ({row['count']}x)" for row in rows)


def _failures(probes: Mapping[str, Any]) -> Iterator[list[str]]:
    for name, probe in probes.items():
        if not (library := probe["library"])["ok"]:
            headline = f"{name}, with the library ({probe['verdict']}; patch {probe['patch']}):"
            yield [headline, textwrap.indent(library["output"] + library["failure"], "  ").rstrip()]


def _conclusion(findings: Mapping[str, Any]) -> Iterator[str]:
    probes = findings["probes"].values()
    stock, library = (
        sum(not probe[side]["ok"] for probe in probes) for side in ("stock", "library")
    )
    yield f"Of {len(probes)} probes, {stock} fail on stock torch, and {library} with the library."
    states = _states(findings)
    for state, remedy in _REMEDIES.items():
        if state in states:
            yield textwrap.fill(remedy, _WIDTH)
    if library and not states & _REMEDIES.keys():
        yield (
            "Every patch is in force. docs/library/testing.md says what to do about a fault that "
            "remains."
        )
    reasons = collections.Counter(findings["left_out"].values())
    yield "Left out: " + ", ".join(f"{count} ({reason})" for reason, count in reasons.items()) + "."
    yield "For all that can run here: pytest --pyargs torch_threadsafe_compile.stress"
