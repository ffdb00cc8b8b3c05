"""Why a step may have to start again, in a slower way."""

from typing import TypedDict

from torch import Tensor


class Changes(TypedDict, total=False):
    """To the fields of the `Call`."""

    has_nan: bool
    switches_model: bool
    needs_whole_rows: bool
    row_seeds: Tensor | None


class Restart(BaseException):  # Not an Exception, which the user's function might catch.
    warning: str
    changes: Changes
    refusal: str | None = None  # Across ranks, if only one of them finds out.


class NeedsTurns(Restart):
    """The call's stages must not overlap."""

    warning = (
        "this call starts again with its stages taking turns, because a `loss_fn`, observer or hook changes the "
        "model while other stages use it. Compute what needs another adapter or mode before the call, or set "
        "`FastPaths(overlap=False)`."
    )

    def __init__(self) -> None:
        self.changes = {"switches_model": True}


class NeedsRows(Restart):
    """An intervention with `by_row=False` must be given whole rows after all."""

    _CAUSE = "an intervention with `by_row=False` is not known to treat each token alone"
    _REMEDY = "To change only some tokens, select them with `where`."
    warning = f"this call starts again and shares less, because {_CAUSE}. {_REMEDY}"
    refusal = f"{_CAUSE}: leave out `by_row=False`. {_REMEDY}"

    def __init__(self) -> None:
        super().__init__(self.refusal)
        self.changes = {"needs_whole_rows": True}


class RowNotFinite(Restart):
    """A mask does not keep one row's NaN from the others in its line, so each row needs a line of its own."""

    warning = "a row is not finite, so this call runs again with its rows apart, or it would spoil others."

    def __init__(self, seeds: Tensor | None) -> None:
        self.changes = {"has_nan": True, "row_seeds": seeds}
