"""What became of the chats: `meta["preparation"]`, and the same in words."""

from collections.abc import Mapping
from typing import Any

from ..leaks import Leak
from .settings import ChatSettings

_DROPPED = {
    "no_reply": "with no reply to train on",
    "too_long": "too long",
    "marked_bad": "marked as bad answers",
    "skipped": "skipped as bad records",
    "in_validation": "also in validation",
}
_REMARKS = {
    "typed_control_tokens": "spell a control token in their text. It becomes that token.",
    "partly_printed": "have tools, reasoning or words that the template does not print.",
    "earlier_reasoning": "have reasoning before the last reply, which the template leaves out.",
}


def report_of(
    facts: Mapping[str, Any], leak: Leak, rows: Mapping[str, int], settings: ChatSettings
) -> dict[str, Any]:
    """Return the report, from the facts of the chats' cache entry and the rows in each split."""
    counts = facts["counts"] | {"in_validation": leak.counts["documents"]}
    return {
        "kept": counts["kept"] - counts["in_validation"],
        **{key: counts.get(key, 0) for key in (*_DROPPED, "truncated", *_REMARKS)},
        "loss_share": counts["scored_tokens"] / counts["tokens"],
        "row_fill": (counts["tokens"] - leak.counts["tokens"]) / (settings.block_size * sum(rows.values())),
        "metadata_fields": facts["metadata_fields"],
        "first_skipped": facts["first_skipped"],
        "fewer_rows_than_a_batch": [split for split, count in rows.items() if count < settings.batch_size],
    }


def describe(report: Mapping[str, Any], rows: Mapping[str, int], batch_size: int) -> str:
    causes = ", ".join(f"{report[key]:,} {cause}" for key, cause in _DROPPED.items() if report[key])
    lines = [
        f"Chats: {report['kept']:,} kept ({report['truncated']:,} of them truncated), "
        f"{sum(report[key] for key in _DROPPED):,} dropped{f' ({causes})' * bool(causes)}.",
        f"Rows: {' and '.join(f'{count:,} {split}' for split, count in rows.items())}, "
        f"{report['row_fill']:.1%} full. {report['loss_share']:.1%} of the tokens carry a loss.",
    ]
    lines += [
        f"{split} has fewer rows than a batch ({rows[split]:,} against {batch_size:,}), so each of its "
        "batches repeats rows."
        for split in report["fewer_rows_than_a_batch"]
    ]
    lines += [f"{report[key]:,} chats {remark}" for key, remark in _REMARKS.items() if report[key]]
    if report["metadata_fields"]:
        lines.append(f"Taken for metadata, and not trained on: {', '.join(report['metadata_fields'])}.")
    if report["first_skipped"]:
        lines.append(f"The first that was skipped: {report['first_skipped']}.")
    return "\n".join(lines)
