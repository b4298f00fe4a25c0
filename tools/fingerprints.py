"""Compare the installed torch with the fingerprints of the tested releases, or record it.

python tools/fingerprints.py             # which functions that patches depend on have changed
python tools/fingerprints.py --record    # count this release as tested
"""

import argparse
import collections
import json
import sys

import torch

from torch_threadsafe_compile._fingerprints import ABSENT, RECORD, fingerprint, recorded
from torch_threadsafe_compile._proof.self_check import dependencies


def by_number(release: str) -> list[int]:
    return list(map(int, release.split(".")))


def users_of_functions() -> dict[str, list[str]]:
    users = collections.defaultdict(list)
    for patch, used in dependencies().items():
        for name in used.functions:
            users[name].append(patch)
    return dict(sorted(users.items()))


def rewrite(release: str, fingerprints: dict[str, str]) -> None:
    """Replace what is recorded for a release. One line for each function keeps diffs readable."""
    lines = []
    for name in sorted({*recorded(), *fingerprints}):
        digests = {r: it for it, rs in recorded().get(name, {}).items() for r in rs if r != release}
        digests |= {release: fingerprints[name]} if name in fingerprints else {}
        releases = collections.defaultdict(list)
        for known in sorted(digests, key=by_number):
            releases[digests[known]].append(known)
        if releases:
            lines.append(f"  {json.dumps(name)}: {json.dumps(releases)}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def compare() -> int:
    """Print what differs from the recorded release that is most like this torch."""
    users = users_of_functions()
    matches = {name: recorded().get(name, {}).get(fingerprint(name), []) for name in users}
    counts = collections.Counter(release for found in matches.values() for release in found)
    nearest = max(counts, key=lambda release: (counts[release], by_number(release)), default="none")
    changed = [name for name, found in matches.items() if nearest not in found]
    for name in changed:
        change = (
            "gone" if fingerprint(name) == ABSENT else "changed" if name in recorded() else "new"
        )
        print(f"{change:<8}{name}  ({', '.join(users[name])})")
    print(f"torch {torch.__version__}: {len(changed)} of {len(users)} differ from torch {nearest}")
    return bool(changed)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--record", action="store_true", help="count this release as tested")
    if parser.parse_args().record:
        release = ".".join(torch.__version__.split(".")[:2])
        names = {*users_of_functions(), *recorded()}  # another build of it may need the others
        rewrite(release, {name: fingerprint(name) for name in names})
        return 0
    return compare()


if __name__ == "__main__":
    sys.exit(main())
