"""Finding the ids that a model treats as more than their embeddings, as RoBERTa's positions do the pad id.

Stages see only embeddings, so a row that holds such an id needs the model's own forward.
"""

from collections.abc import Callable

from shardpipe.partition.model.anatomy import Anatomy


def special_ids(anatomy: Anatomy) -> dict[str, tuple[int, ...]]:
    """The ids that the config names, by its field."""
    config = anatomy.model.config
    fields = vars(config.get_text_config()) | {name: x for name, x in vars(config).items() if x is not None}
    named = {name: x for name, x in fields.items() if name.endswith(("token_id", "token_index", "pad_index"))}
    listed = {name: x if isinstance(x, list | tuple) else [x] for name, x in named.items()}
    valid = {
        name: tuple(i for i in ids if isinstance(i, int) and 0 <= i < anatomy.vocab_size)
        for name, ids in listed.items()
    }
    return {name: ids for name, ids in valid.items() if ids}


def fields_of_odd_ids(anatomy: Anatomy, objects_to: Callable[[tuple[int, ...]], object]) -> set[str]:
    """Fields and not ids, so that what a narrow model shows holds for the real one. Most models need one trial."""
    fields = special_ids(anatomy)
    if not fields or not objects_to(tuple({i for ids in fields.values() for i in ids})):
        return set()
    return {name for name, ids in fields.items() if objects_to(ids)}
