"""What a trainer with no config takes from the producers, which may have been given different configs."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.errors import ConfigError
from ..common.format.meta import Meta
from ..common.format.stream import differences
from ..common.protocol.directory import QueueDir
from ..common.protocol.members import Roster


def inherit(
    queue: str, meta: Meta, table: Mapping[str, Any], out: Path | None
) -> tuple[dict[str, Any], str]:
    """Return the live producers' `[train]` with `table` on top, and their config's name.

    Raises `ConfigError` if they differ in anything that `table` and `out` leave open.
    """
    roster = Roster(QueueDir(queue), trainers=False)
    while any(peer.serving and peer.alive is None for peer in roster.look().values()):
        time.sleep(0.2)  # Another host's heartbeat has to be seen to move.
    offers = {
        str(peer): peer.meta for peer in roster.look().values() if peer.serving and peer.alive and peer.meta
    }
    (first, offer), *others = offers.items() or [("", meta)]
    for other, rival in others:
        tables = ({f"train.{k}": v for k, v in {**own.train, **table}.items()} for own in (offer, rival))
        if found := differences(next(tables), next(tables), f"the {first}", f"the {other}"):
            raise ConfigError(f"the producers disagree: {found}. Give the trainer a CONFIG of its own.")
        if out is None and offer.name != rival.name:
            raise ConfigError(
                f"the producers' configs are called {offer.name} and {rival.name}, so it is unclear "
                "which run this is. Give the trainer a CONFIG, or --out."
            )
    return {**offer.train, **table}, offer.name
