"""The text embedder: what a language model makes of the text at each grid position, blended with how it looks."""

import json
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from onward import OnwardError
from onward.readers.extras import optional, quiet
from onward.readers.hub import Description, hub, located
from onward.recipes.tables.config import Words
from onward.recipes.tables.filling import filled
from onward.recipes.tables.table import Cell, Lines, Text, plain


def texts_by_position(rows: Lines, columns: Lines, texts: Sequence[Text], shape: Sequence[int]) -> list[str]:
    """Row by row, on a grid that is padded to `shape`."""
    places = [Cell(row, column, row + 1, column + 1) for row, column in np.ndindex(len(rows) - 1, len(columns) - 1)]
    found = {cell[:2]: plain(cell.markup) for cell in filled(places, rows, columns, texts)}
    return [found.get(place, "").encode(errors="replace").decode() for place in np.ndindex(*shape)]


class Reader(nn.Module):
    def __init__(self, settings: Words, description: Description, width: int, heads: int) -> None:
        super().__init__()
        self.origin = located(settings.name or "")
        with quiet("transformers", "tables") as transformers:
            config = transformers.AutoConfig.for_model(**json.loads(description["config.json"]) | {"dtype": "float32"})
            self.encoder = transformers.AutoModel.from_config(config, trust_remote_code=False).train()
        self.tokeniser = optional("tokenizers", "tables").Tokenizer.from_str(description["tokenizer.json"])
        self.tokeniser.enable_padding(pad_id=config.pad_token_id, pad_to_multiple_of=8)
        self.tokeniser.enable_truncation(settings.max_length)
        self.tokeniser.encode_special_tokens = True  # "[SEP]" in a cell is text
        self.mlp = nn.Sequential(nn.Linear(config.hidden_size, width), nn.ReLU(), nn.Linear(width, width))
        self.project = nn.Linear(2 * width, width)
        self.blender = nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0, batch_first=True)

    def fill_first_weights(self) -> None:
        with hub("text.name", self.origin, "tables") as transformers:
            options = {"trust_remote_code": False, "output_loading_info": True}
            source, report = transformers.AutoModel.from_pretrained(self.origin, **options)
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise OnwardError(f"text.name: the weights of {self.origin} lack {missing[0]}. Give the model's own files.")
        self.encoder.load_state_dict(source.state_dict())

    def forward(self, looks: Tensor, inside: Tensor, texts: Sequence[str]) -> Tensor:
        """`texts` has one for each position of `looks`, which is [B, R, C, width]."""
        distinct = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        encodings = self.tokeniser.encode_batch([text or " " for text in distinct])
        rows = torch.tensor([(own.ids or [0], own.attention_mask or [0]) for own in encodings])
        ids, mask = rows.to(looks.device).unbind(1)
        tokens = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        meanings = self.mlp((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(1))
        meanings = meanings[torch.tensor([distinct[text] for text in texts]).to(looks.device)].view(looks.shape)
        both = self.project(torch.cat([looks, meanings], 3)).flatten(1, 2)
        return self.blender(both, src_key_padding_mask=~inside.flatten(1)).view(looks.shape)
