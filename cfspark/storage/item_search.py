"""Finding items by id or by name."""

from cfspark.errors import InputError
from cfspark.schemas.ids import normalise_id
from cfspark.storage.table_store import TableStore


def search_items(store: TableStore, release_id: str, text: str) -> list[tuple[str, str]]:
    """Return the (id, name) of the item with the id `text`, or else of those whose name has all its words.

    Letter case is ignored in names. Exact matches come first, and then items with more users.

    Raises:
        InputError: Nothing matches.
    """
    if rows := store.lookup_rows("catalogue", {"release_id": [release_id], "item": [normalise_id(text)]}):
        return [(str(rows[0]["item"]), rows[0]["name"])]
    words = text.casefold().split()
    rows = store.lookup_rows("catalogue", {"release_id": [release_id]}, columns=["item", "name", "users"])
    matches = [row for row in rows if row["name"] and all(word in row["name"].casefold() for word in words)]
    if not matches:
        raise InputError(f"There is no item with the id or name {text!r} in {release_id}.")
    matches.sort(key=lambda row: (row["name"].casefold().split() != words, -row["users"], row["item"]))
    return [(str(row["item"]), row["name"]) for row in matches]
