"""Checks that a run is still the same run, when it resumes or spans processes."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._base.errors import InputError
from .._data.counts import Counts
from .._data.schedule import Mix
from .._drafters.architectures import ARCHITECTURES
from .._drafters.config import DrafterConfig
from .._formats.checkpoint import Record
from .._settings.changes import differences
from .._settings.config_file import read_config_file, stored_settings
from .._settings.fields import flag, plain
from .._settings.training import TrainConfig, overruled_by

_log = logging.getLogger(__name__)

# Settings that decide what is learned. Threads, devices, precision and memory are free to change.
_SIZES = ("layers", "taps", "block_size", "intermediate_size", "sliding_window", "mask_token_id")
_SHAPE = ("architecture", *_SIZES)
_SAMPLING = ("seed", "batch_size", "max_length", "anchors", "data_weights")
_RECIPE = (*_SAMPLING, "position_weights", "loss_decay", "labels", "vocabulary", "thinking")
# These are changed on purpose, to extend or rescue a run.
_SCHEDULE = ("steps", "epochs", "learning_rate", "warmup_ratio", "weight_decay")
_SAVING = ("save_every", "keep_checkpoints")  # a default must not delete what the run has kept
_LASTING = (*_SHAPE, "optimizer", *_RECIPE, *_SCHEDULE, *_SAVING)


def lasting_settings(config: TrainConfig) -> dict[str, Any]:
    return {name: plain(getattr(config, name)) for name in _LASTING}


def drafter_shape(config: DrafterConfig) -> dict[str, Any]:
    return {name: plain(value) for name, value in vars(config).items()}


def inherit(config: TrainConfig, record: Record) -> TrainConfig:
    """Fill the settings that are not given from the checkpoint: defaults vary by machine."""
    given = {name: value for name, value in lasting_settings(config).items() if value is not None}
    kept = record.settings | overruled_by(given)
    unset: dict[str, Any] = {name: kept.get(name) for name in _LASTING if name not in given}
    return dataclasses.replace(config, **unset)


def fingerprint_data(counts: Counts, mix: Mix | None = None) -> dict[str, Any]:
    digest = counts.digest.hexdigest()[:16]
    sizes = {"mixed from": list(mix.sizes)} if mix else {}
    return {"data": {"rows": counts.used, "samples": counts.samples, "digest": digest, **sizes}}


def check_settings(record: Record, config: TrainConfig, inputs: Mapping[str, Any]) -> None:
    now = lasting_settings(config)

    def changed(names: tuple[str, ...]) -> list[str]:
        return differences(record.settings, {name: now[name] for name in names})

    _refuse_shape(changed(_SHAPE))
    if changes := changed(("optimizer",)):
        raise InputError(
            f"cannot resume: {changes[0]}, and the stored moments do not fit. Restore that, or "
            "give this run as --init to a new one"
        )
    check_inputs(record, config, inputs, changed(_RECIPE))
    if changes := changed(_SCHEDULE):
        _log.warning("The optimizer follows a new schedule from here: %s.", "; ".join(changes))


def report_other_changes(stored: Path, config: TrainConfig) -> None:
    """Warn of other settings that differ from the last start's, such as a forgotten flag."""
    with contextlib.suppress(InputError):
        defaults = TrainConfig(target=config.target, data=config.data, out=config.out)
        then, now = stored_settings(defaults) | read_config_file(stored), stored_settings(config)
        names = (then.keys() | now.keys()) - {*_SHAPE, "optimizer", *_RECIPE, *_SCHEDULE}
        then, now = ({name: each.get(name) for name in sorted(names)} for each in (then, now))
        if changes := differences(then, now, flag):
            _log.warning("Since the last start, %s.", "; ".join(changes))


def check_inputs(
    record: Record, config: TrainConfig, inputs: Mapping[str, Any], others: Sequence[str] = ()
) -> None:
    """Refuse changed fingerprints, and the changes in `others`, unless --accept-changes."""
    if changes := "; ".join([*others, *differences(record.inputs, inputs)]):
        if not config.accept_changes:
            raise InputError(
                f"cannot resume: {changes}. Restore that, choose another --out, or go on with "
                "--accept-changes"
            )
        _log.warning("Going on, although %s.", changes)


def stored_shape(record: Record) -> DrafterConfig:
    """Rebuild the drafter's config, which a resumed run keeps whatever today's defaults are."""
    kind = ARCHITECTURES[record.drafter.get("architecture", "dflash")].config
    values = {field.name: record.drafter.get(field.name) for field in dataclasses.fields(kind)}
    _refuse_shape(differences(record.drafter, values, str))
    return record.shape


def check_processes_agree(each: list[dict[str, Any]]) -> None:
    for rank, own in enumerate(each):
        if names := [name for name in own if own[name] != each[0][name]]:
            raise InputError(f"processes 0 and {rank} differ in {', '.join(names)}")


def _refuse_shape(changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"cannot resume with another shape of drafter: {'; '.join(changes)}. Restore that, or "
            "choose another --out"
        )
