"""The page's categories, which combine those of the labels with those of the result, and the edits of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from coseg_torch.annotations import RejectedRow
from coseg_torch.annotations.label import DEFAULT_CATEGORY
from coseg_torch.annotations.mask_reader import MAX_MASK_VALUE
from coseg_torch.errors import InputError
from coseg_torch.media.names import fold_name
from coseg_torch.web.state.label_store import LabelState
from coseg_torch.web.state.result_view import ResultView


@dataclass(frozen=True)
class CategoryTable:
    """The `plan_*` methods return changes for `LabelStore.apply_change`."""

    label_state: LabelState
    result_view: ResultView

    @cached_property
    def current_names(self) -> dict[str, str | None]:
        """Maps each of the result's categories to its current name, or to None if it was removed."""
        renamed, view = self.label_state.renamed, self.result_view
        return {name: renamed.get(f"{view.id} {name}", name) for name in view.categories}

    @cached_property
    def names(self) -> list[str]:
        """In the page's order. Empty until a category is named or used."""
        return list(dict.fromkeys([*self.label_state.categories, *filter(None, self.current_names.values())]))

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The categories that the page offers, numbered from 1."""
        return {name: number for number, name in enumerate(self.names or [DEFAULT_CATEGORY], 1)}

    @cached_property
    def queries(self) -> dict[str, str]:
        """The search text of each category that has one: the next run's `find`."""
        inherited = {self.current_names.get(name): text for name, text in self.result_view.queries.items()}
        texts = {name: self.label_state.queries.get(name, inherited.get(name)) for name in self.names}
        return {name: text for name, text in texts.items() if text}

    @property
    def differs_from_result(self) -> bool:
        is_renamed = any(name != current for name, current in self.current_names.items())
        return is_renamed or self.queries != self.result_view.queries

    def get_result_categories(self, name: str) -> tuple[str, ...]:
        """Return the result's categories that are now called `name`; several after a merge."""
        return tuple(original for original, current in self.current_names.items() if current == name)

    def find_name(self, name: str) -> str | None:
        """Return the category that the label file would not distinguish from `name`."""
        return next((other for other in self.names if fold_name(other) == fold_name(name)), None)

    def plan_addition(self, queries: Mapping[str, str]) -> dict[str, Any]:
        """Add the missing categories among the keys of `queries`, and set their search texts; "" is none."""
        queries = {self.find_name(name) or name: text for name, text in queries.items()}
        names = list(dict.fromkeys([*self.names, *queries]))
        if len(names) > MAX_MASK_VALUE:
            raise InputError(f"a run takes at most {MAX_MASK_VALUE} categories")
        return {"categories": names, "queries": {**self.label_state.queries, **queries}}

    def plan_replacement(self, old: str, new: str | None) -> dict[str, Any]:
        """Rename `old` to `new`, which merges them if `new` exists. None removes it with its labels.

        This covers the rows that are set aside, and the result's masks. The caller resolves a merge's contradictions.
        """

        def map_name(name: str | None) -> str | None:
            return new if name == old else name

        state, result_id = self.label_state, self.result_view.id
        names = [name for name in self.names if name != old] if new in self.names else map(map_name, self.names)
        categories = list(filter(None, names))
        queries = {new: self.queries.get(old, "")} | self.queries
        return {
            "categories": categories,
            "queries": {name: queries.get(name, "") for name in categories},
            "renamed": {f"{result_id} {name}": map_name(current) for name, current in self.current_names.items()},
            "labels": [
                label if label.category != old else replace(label, category=name)
                for label in state.labels
                if (name := map_name(label.category))
            ],
            "rejected_rows": list(_replace_row_category(state.rejected_rows, old, new)),
        }


def _replace_row_category(rows: Iterable[RejectedRow], old: str, new: str | None) -> Iterable[RejectedRow]:
    for row in rows:
        if fold_name(" ".join(row.cells.get("category", "").split()) or DEFAULT_CATEGORY) != fold_name(old):
            yield row
        elif new:
            yield replace(row, cells=row.cells | {"category": new})
