"""A text with `{column}` fields."""

from collections.abc import Sequence
from string import Formatter


class Template:
    """Fills fields with plain values. Unlike `str.format`, a name may hold dots, digits and spaces."""

    def __init__(self, template: str) -> None:
        try:
            parts = list(Formatter().parse(template))
        except ValueError as error:
            raise ValueError(f"--template {template!r}: {error}. Write a literal brace twice.") from None
        if any(field == "" or spec or conversion for _, field, spec, conversion in parts):
            raise ValueError(f"--template {template!r}: a field is a column's name. Write a literal brace twice.")
        self.fields = [field for _, field, _, _ in parts if field]
        if not self.fields:
            raise ValueError(f"--template {template!r} has no field: put {{text}} where the text goes.")
        self._positional = "".join(
            literal.replace("{", "{{").replace("}", "}}") + ("{}" if field else "") for literal, field, _, _ in parts
        )

    def fill(self, values: Sequence[str]) -> str:
        """`values` has one for each of `fields`."""
        return self._positional.format(*values)
