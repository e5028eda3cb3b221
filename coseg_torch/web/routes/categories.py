"""The routes that add, edit, merge and remove categories. Each is one undo step."""

from typing import Annotated

from fastapi import APIRouter, Body

from coseg_torch.annotations import Label, resolve_labels
from coseg_torch.annotations.frame_lookup import EXACT_NAME_PREFIX
from coseg_torch.errors import InputError
from coseg_torch.web.routes.common import Text
from coseg_torch.web.state.category_merging import merge_labels
from coseg_torch.web.state.label_operations import format_label_counts
from coseg_torch.web.state.session import Session


def create_category_routes(session: Session) -> APIRouter:
    routes, store = APIRouter(), session.label_store

    def require_category(name: str) -> None:
        if name not in session.snapshot.categories.numbers:
            raise InputError(f"there is no category {name} any more")

    @routes.post("/category")
    def save_category(
        name: Text, old: Annotated[str | None, Body()] = None, query: Annotated[str | None, Body()] = None
    ) -> dict[str, str]:
        """Add a category, or rename `old`. The first to be named replaces the unused default.

        `query` is its search text: "" for none, and None to leave it as it is.
        """
        with session.lock_labels():
            table, name = session.snapshot.categories, normalize_category_name(session, name)
            if old is not None:
                require_category(old)
            if table.find_name(name) not in (None, old):
                raise InputError(f"there is a category {name} already" + "; merge them below" * (old is not None))
            text = table.queries.get(old or "", "") if query is None else session.validate_query(query)
            if old is None or old not in table.names:
                store.apply_change(f"adding {name}", {"category": name}, **table.plan_addition({name: text}))
            elif (name, text) != (old, table.queries.get(old, "")):
                changes = table.plan_replacement(old, name) if name != old else table.plan_addition({})
                changes["queries"][name] = text
                store.apply_change(f"editing {old}", {}, {old: name}, **changes)
        return {"category": name}

    @routes.post("/merge-categories")
    def merge_categories(source: Text, target: Text) -> dict[str, str]:
        with session.lock_labels():
            require_category(source)
            require_category(target)
            if source == target:
                raise InputError("choose another category to merge into")
            labels, contradicted = merge_labels(session, source, target)
            changes = session.snapshot.categories.plan_replacement(source, target) | {"labels": labels}
            store.apply_change(f"merging {source} into {target}", {}, {source: target}, **changes)
        detail = f" That overrode {format_label_counts(contradicted)}." if contradicted else ""
        return {"category": target, "notice": f"Merged {source} into {target}.{detail}"}

    @routes.post("/remove-category")
    def remove_category(name: Text) -> dict[str, str]:
        with session.lock_labels():
            require_category(name)
            removed = [label for label in store.state.labels if label.category == name]
            changes = session.snapshot.categories.plan_replacement(name, None)
            store.apply_change(f"removing {name}", {"category": name}, **changes)
        return {"notice": f"Removed {name}" + (f", with {format_label_counts(removed)}." if removed else ".")}

    return routes


def normalize_category_name(session: Session, name: str) -> str:
    """Return `name` as the label file will read it back."""
    sources = session.snapshot.result_view.listing.sources[:1]
    if not name.strip() or not sources:
        raise InputError("a category needs a name, and something to label")
    label = Label(EXACT_NAME_PREFIX + sources[0].name, "all", category=name, origin="Name")
    return resolve_labels(sources, [], label)[0].category
