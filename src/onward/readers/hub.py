"""Text models from the Hugging Face hub, or from a folder."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.errors import OnwardError
from onward.readers.extras import explained, quiet

#: The text of config.json and of the tokeniser's files, by name.
Description = dict[str, str]


@contextlib.contextmanager
def hub(setting: str, name: str, extra: str) -> Iterator[Any]:
    """Yields `transformers`, quiet, and explains its failure to load `name`."""
    remedy = (
        "Give the name of a model on the Hugging Face hub, or a folder with its config.json, tokeniser and weights."
    )
    with quiet("transformers", extra) as transformers, explained(f"{setting}: cannot load {name}", remedy):
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise FileNotFoundError("there is no such folder")
        yield transformers


def located(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def describe_encoder(setting: str, name: str, extra: str, dropout: float | None = None, **options: Any) -> Description:
    """All that it takes to build an encoder and its tokeniser again without a download. `options` are the latter's."""
    name = located(name)
    with hub(setting, name, extra) as transformers, tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokeniser = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, split_special_tokens=True, **options
        )
        if not hasattr(tokeniser, "backend_tokenizer") or tokeniser.pad_token_id is None or config.is_encoder_decoder:
            raise OnwardError(f"{setting}: {name} is no encoder with a tokenizer.json and a padding token. Try BERT.")
        # Tables are often rounded up. Without its files, a tokeniser comes back with only the special tokens.
        if not 0.9 * config.vocab_size <= len(tokeniser) <= config.vocab_size:
            raise OnwardError(
                f"{setting}: the vocabulary of {name} has {len(tokeniser):,} entries, but its model is for "
                f"{config.vocab_size:,}. Put the model's own tokeniser files beside it."
            )
        config.pad_token_id = tokeniser.pad_token_id
        for key in config.to_dict() if dropout is not None else ():
            if "dropout" in key and isinstance(getattr(config, key), float | int):
                setattr(config, key, dropout)
        config.save_pretrained(folder)
        tokeniser.save_pretrained(folder)
        return {file.name: file.read_text(encoding="utf-8") for file in Path(folder).glob("*.json")}
