"""A text with `{column}` fields."""

from collections.abc import Sequence
from string import Formatter

PLAIN = "{text}"


class Template:
    """Fills fields with plain values. Unlike `str.format`, a name may hold dots, digits and spaces."""

    def __init__(self, template: str) -> None:
        try:
            parts = list(Formatter().parse(template))
        except ValueError as error:
            raise ValueError(f"--template {template!r}: {error}. Write a literal brace twice.") from None
        if any(field == "" or spec or conversion for _, field, spec, conversion in parts):
            raise ValueError(f"--template {template!r}: a field is a column's name. Write a literal brace twice.")
        self.source = template
        self._literals = [""]  # what stands before, between and after the fields
        for literal, field, _, _ in parts:
            self._literals[-1] += literal
            self._literals += [""] if field else []
        self.fields = [field for _, field, _, _ in parts if field]
        if not self.fields:
            raise ValueError(f"--template {template!r} has no field: put {{text}} where the text goes.")
        self._positional = "{}".join(each.replace("{", "{{").replace("}", "}}") for each in self._literals)

    def fill(self, values: Sequence[str]) -> str:
        """`values` has one for each of `fields`."""
        return self._positional.format(*values)

    def around(self, text: str) -> str:
        """Filled from one text."""
        if len(set(self.fields)) > 1:
            raise ValueError(f"--template {self.source!r} has several fields, and there is one text: write it in full.")
        return self.fill([text] * len(self.fields))

    def fits(self, text: str) -> bool:
        """Whether filling could have given this text."""
        first, *middle, last = self._literals
        if not text.startswith(first):
            return False
        rest = text.removeprefix(first)
        for literal in filter(None, middle):
            _, found, rest = rest.partition(literal)
            if not found:
                return False
        return rest.endswith(last)

    def inside(self, text: str) -> str | None:
        """The one value that `around` makes this text from, if there is one."""
        value = text.removeprefix(self._literals[0]).removesuffix(self._literals[-1])
        return value if len(self.fields) == 1 and self.around(value) == text else None
