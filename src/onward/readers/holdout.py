"""How many labelled images to keep out of training, where the data has no validation part."""

from onward.errors import OnwardError

MOST_HELD_OUT, FEWEST_TO_HOLD_OUT_FROM = 500, 20


def holdout_count(wanted: int | None, distinct: int, things: str, notes: list[str]) -> int:
    """The setting `data.holdout`, or else a tenth. `notes` gets a line for the log if any are held out."""
    count = wanted
    if count is None:
        count = min(distinct // 10, MOST_HELD_OUT) if distinct >= FEWEST_TO_HOLD_OUT_FROM else 0
    if count and count >= distinct:
        raise OnwardError(f"data.holdout={count} would leave none of the {distinct} {things}. Lower it.")
    if count:
        notes.append(f"{count:,} {things} are kept out of training, to validate on (data.holdout).")
    return count
