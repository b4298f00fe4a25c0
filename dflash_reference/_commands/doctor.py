"""`doctor`: check the GPUs and the kernels that hybrid targets need."""

from .flags import command


@command("doctor", "check the GPUs and the kernels that hybrid targets need")
def main() -> int:
    from .._target.diagnosis import describe, diagnose

    found = diagnose()
    print(describe(found))
    return 0 if found.is_healthy else 1
