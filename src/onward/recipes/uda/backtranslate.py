"""Paraphrases by translating each sentence into another language and back, sampling at both legs."""

import hashlib
import itertools
import json
import os
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from onward import OnwardError, Section
from onward.readers.hub import hub, located
from onward.readers.outputs import replaced
from onward.recipes.uda import sources
from onward.recipes.uda.config import Columns
from onward.recipes.uda.sources import Ids, Record, Source

MAX_SENTENCE = 299  # characters

_ROWS_AT_ONCE = 32  # the most work that a kill can cost


class Leg(Section):
    model: str
    prefix: str = Field(default="", description="Put before each sentence, as T5 needs 'translate English to French:'.")
    source: str | None = Field(default=None, description="A multilingual model's code for the language that it reads.")
    target: str | None = Field(default=None, description="The token of the language that it writes.")


class Settings(Section):
    there: Leg
    back: Leg
    data: Columns = Columns()
    temperature: PositiveFloat = 0.9
    seed: NonNegativeInt = 0
    batch_size: PositiveInt = Field(default=64, description="Sentences in one pass.")
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")


def sentences(text: str) -> list[str]:
    """Translation models know sentences, and stop early in long ones: those are cut at commas, then between words."""
    found = []
    for sentence in re.split(r"(?<=[.!?])\s+|(?<=[.!?][\"')])\s+|(?<=[。！？])", " ".join(text.split())):
        clauses = re.split(r"(?<=[,;:])\s+", sentence) if len(sentence) > MAX_SENTENCE else [sentence]
        found += [part for clause in clauses for part in textwrap.wrap(clause, MAX_SENTENCE, break_on_hyphens=False)]
    return found


class _Translator:
    def __init__(self, name: str, leg: Leg, settings: Settings) -> None:
        self.prefix, self.settings = f"{leg.prefix} ".lstrip(), settings
        accelerator = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        with hub(f"--{name}", leg.model, "uda") as transformers:
            place, language = located(leg.model), {"src_lang": leg.source} if leg.source else {}
            self.tokeniser = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False, **language)
            self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(place, trust_remote_code=False)
        try:
            self.model.to(accelerator if settings.device == "auto" else settings.device).eval()
        except (RuntimeError, AssertionError):
            raise OnwardError(f"device: {settings.device} is not available, or has no room. Try device=cpu.") from None
        self.positions = getattr(self.model.config, "max_position_embeddings", 512)
        self.first = {"forced_bos_token_id": self.tokeniser.get_vocab().get(leg.target)} if leg.target else {}
        if None in self.first.values():
            raise OnwardError(f"{name}.target: {leg.model} has no token {leg.target!r}. Give one such as fra_Latn.")

    def __call__(self, texts: Sequence[str]) -> list[str]:
        order, size = sorted(range(len(texts)), key=lambda i: len(texts[i])), self.settings.batch_size
        results = [""] * len(texts)
        for rows in (order[start : start + size] for start in range(0, len(order), size)):
            given = [self.prefix + texts[row] for row in rows]
            inputs = self.tokeniser(
                given, padding=True, truncation=True, max_length=self.positions, return_tensors="pt"
            )
            made = self.model.generate(
                input_ids=inputs["input_ids"].to(self.model.device),
                attention_mask=inputs["attention_mask"].to(self.model.device),
                # Whatever search the model's own settings ask for, this is plain sampling.
                do_sample=True,
                num_beams=1,
                top_k=0,
                top_p=1.0,
                temperature=self.settings.temperature,
                max_length=min(2 * inputs["input_ids"].shape[1] + 10, self.positions),
                max_new_tokens=None,
                **self.first,
            )
            for row, text in zip(rows, self.tokeniser.batch_decode(made, skip_special_tokens=True), strict=True):
                results[row] = text.strip()
        return results


def backtranslate(texts: Path, output: Path, settings: Settings, tell: Callable[[str], None]) -> Iterator[int]:
    """Yields how many more rows are done. They gather in `<output>.partial`, after a line that names the task."""
    if output.suffix.lower() != ".jsonl":
        raise OnwardError(f"The output is JSON Lines. Call it {output.stem}.jsonl.")
    source, partial = Source(texts, settings.data), output.with_name(f"{output.name}.partial")
    task = repr((source.identity(), settings.model_dump(exclude={"device", "batch_size"})))
    heading = hashlib.sha256(task.encode()).hexdigest().encode() + b"\n"
    total = sum(1 for _ in source)  # a bad row shows now, not after hours
    if output.exists():
        raise OnwardError(f"{output} already exists, and is complete if this command wrote it. Choose another name.")
    translators = [_Translator(name, getattr(settings, name), settings) for name in ("there", "back")]

    with replaced(output) as finished:
        try:
            lock = FileLock(f"{partial}.lock").acquire(timeout=0)
        except Timeout:
            raise OnwardError(f"Another process is writing {output}. Stop it, or choose another name.") from None
        with lock, partial.open("a+b") as file:
            done = _whole_rows(partial, heading)
            tell(f"Translating {total - done:,} texts" + f", after the {done:,} in {partial}" * bool(done) + ".")
            yield done
            records = itertools.islice(source, done, None)
            while chunk := list(itertools.islice(records, _ROWS_AT_ONCE)):
                torch.manual_seed(int.from_bytes(hashlib.sha256(b"%d %d" % (settings.seed, done)).digest()[:7]))
                file.write("".join(json.dumps(row) + "\n" for row in _rows(chunk, source, translators)).encode())
                file.flush()
                os.fsync(file.fileno())
                done += len(chunk)
                yield len(chunk)
            file.seek(len(heading))
            same = 0
            with finished.open("wb") as target:
                for line in file:
                    target.write(line)
                    same += (row := json.loads(line))["augmented"] == row["text"]
    tell(f"{same:,} of the {total:,} texts stand in for their paraphrase, which was the same or unusable.")
    partial.unlink()
    Path(f"{partial}.lock").unlink(missing_ok=True)


def _whole_rows(partial: Path, heading: bytes) -> int:
    """Cut the file back to its last whole run of rows, and count them."""
    with partial.open("r+b") as file:
        if not heading.startswith(file.readline(len(heading))):
            raise OnwardError(f"{partial} is from other texts or settings. Use those, or delete it to start again.")
        file.seek(0)
        file.write(heading)
        rows, end = 0, len(heading)
        for count, line in enumerate(iter(file.readline, b""), 1):
            if line.endswith(b"\n") and count % _ROWS_AT_ONCE == 0:
                rows, end = count, file.tell()
        file.truncate(end)
    return rows


def _rows(chunk: list[Record], source: Source, translators: list[_Translator]) -> Iterator[dict[str, str]]:
    pairs = [record.text for record in chunk if not isinstance(record.text, Ids)]
    if len(pairs) < len(chunk):
        raise OnwardError(f"{source.path} holds token ids. Give the texts that they were made from.")
    split = [[sentences(text) for text in pair] for pair in pairs]
    flat = [sentence for pair in split for text in pair for sentence in text]
    for translate in translators:
        flat = translate(flat)
    translated = iter(flat)
    for record, pair, parts in zip(chunk, pairs, split, strict=True):
        first, second = (
            sources.usable(text, " ".join(itertools.islice(translated, len(part))))
            for text, part in zip(pair, parts, strict=True)
        )
        row = {"text": pair[0], "label": record.label, "augmented": first}
        yield row | {"pair": pair[1], "augmented_pair": second} if source.columns.pair else row
