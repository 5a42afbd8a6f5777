"""Move to the next stage when the validation loss has stopped improving."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Curriculum:
    stage: int = 0
    best_loss: float = math.inf
    stale_count: int = 0

    def after(self, val_loss: float, stages: list[dict[str, Any]]) -> "Curriculum":
        """Return the state after one more evaluation. A new stage sets its own best loss."""
        if val_loss < self.best_loss:
            return Curriculum(self.stage, val_loss)
        if self.stale_count + 1 >= stages[self.stage]["val_loss_stale_count"] and self.stage + 1 < len(
            stages
        ):
            return Curriculum(self.stage + 1)
        return Curriculum(self.stage, self.best_loss, self.stale_count + 1)
