"""The training rows with ``--edits``. Each draw follows from its seed, so a run can resume."""

import dataclasses
import random

from floodingx_ext._edits import Editor
from floodingx_ext.data import Examples
from floodingx_ext.finetune._train.settings import Settings


def editor_for(settings: Settings, examples: Examples) -> Editor | None:
    """Fail before any training if there would be nothing to edit."""
    if not settings.edits:
        return None
    try:
        editor = Editor(settings.edits, settings.edit_kind, **vars(settings.paths))
    except FileNotFoundError as error:
        raise ValueError(
            f"{error} Or pass --wordnet with a folder that holds data.noun, or --edit-kind typos."
        ) from None
    if not any(editor.can_edit(text) for row in examples.texts for text in row):
        raise ValueError(
            f"Training finds no word to edit in {examples.source}. Typos need words of four "
            "letters or more with spaces between them, and synonyms need English."
        )
    return editor


def edited(examples: Examples, editor: Editor | None, seed: int) -> Examples:
    if editor is None:
        return examples
    generator = random.Random(seed)
    texts = [tuple(editor.edit(text, generator) for text in row) for row in examples.texts]
    return dataclasses.replace(examples, texts=texts)
