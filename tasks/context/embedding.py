"""Text embeddings, from a GloVe file or a sentence encoder on ONNX Runtime."""

import functools
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.context.text import Vectors, compute_mean_vectors, normalize_text
from bidwright.storage.errors import InvalidInputError, InvalidSettingsError
from bidwright.storage.pretrained import ModelUnavailableError, create_onnx_session, resolve_model_file
from bidwright.storage.readers.files import VersionedFile, find_files
from bidwright.tasks.core.stage import StageContext

MAX_TOKENS, TOKENS_PER_BATCH, TEXTS_PER_TASK = 64, 512, 2000


@dataclass(frozen=True)
class TextEncoder:
    """Embeds texts with the GloVe file if there is one, or else with the sentence encoder `model_name`."""

    glove_path: str | None
    model_name: str

    @property
    def name(self) -> str:
        return self.glove_path or self.model_name

    def find_glove_file(self) -> VersionedFile:
        """Return the file at `glove_path`. Raises InvalidSettingsError unless exactly one matches."""
        if len(files := find_files(self.name)) != 1:
            raise InvalidSettingsError(f"There is no GloVe file at {self.name}. Check glove under [context].")
        return files[0]

    def __call__(self, texts: Sequence[str]) -> Vectors:
        """Return a vector for each normalized text; zeros for an empty one."""
        if self.glove_path:
            return _embed_with_glove(self.find_glove_file(), texts)
        return _embed_sentences(self.model_name, texts)


@dataclass(frozen=True)
class EmbeddingTable:
    """Raw texts with their vectors, shape (text_count, width)."""

    texts: pa.Array
    vectors: Vectors

    @staticmethod
    def from_texts(texts: pa.Array, encoder: TextEncoder, context: StageContext | None = None) -> "EmbeddingTable":
        """Embed each distinct normalized text once, on the executor of `context` if there are many."""
        normalized = pa.array(map(normalize_text, texts.to_pylist()), pa.string()).dictionary_encode()
        distinct = normalized.dictionary.to_pylist()
        if context and not encoder.glove_path and len(distinct) > TEXTS_PER_TASK:
            starts = range(0, len(distinct), TEXTS_PER_TASK)
            batches = [distinct[start : start + TEXTS_PER_TASK] for start in starts]
            vectors = np.concatenate(list(context.map_items("Embedding text", encoder, batches)))
        else:
            vectors = encoder(distinct)
        return EmbeddingTable(texts, vectors[normalized.indices.to_numpy()])

    @staticmethod
    def from_table(table: pa.Table) -> "EmbeddingTable":
        """Return the embeddings in a table that `to_table` made."""
        vectors = table["vector"].combine_chunks().flatten().to_numpy()
        return EmbeddingTable(table["text"].combine_chunks(), vectors.reshape(len(table), -1))

    def to_table(self) -> pa.Table:
        """Return the stored form, with the columns `text` and `vector`."""
        vectors = pa.FixedSizeListArray.from_arrays(self.vectors.ravel(), self.vectors.shape[1])
        return pa.table({"text": self.texts, "vector": vectors})

    def __call__(self, texts: pa.Array) -> Vectors:
        """Return the vector of each of `texts`; zeros for one that is not in the table."""
        indices = pc.index_in(texts, self.texts).fill_null(-1).to_numpy()
        vectors = self.vectors[indices]
        vectors[indices < 0] = 0
        return vectors


def _embed_with_glove(file: VersionedFile, texts: Sequence[str]) -> Vectors:
    """Return mean word vectors. The file is streamed, and only the words in `texts` are parsed."""
    vocabulary = {word.encode() for text in texts for word in text.split()}
    word_vectors, width = {}, 0
    with pa.input_stream(file.open(), "gzip" if file.name.endswith(".gz") else None) as stream:
        for line_number, line in enumerate(io.BufferedReader(stream, 1 << 20), 1):
            word, _, numbers = line.removeprefix(b"\xef\xbb\xbf").partition(b" ")
            is_word2vec_header = line_number == 1 and numbers.strip().isdigit()
            if is_word2vec_header or (width and word not in vocabulary):
                continue
            try:
                vector = np.array(numbers.split(), np.float32)
            except ValueError:
                vector = np.empty(0, np.float32)
            width = width or len(vector)
            if not (0 < len(vector) == width and np.isfinite(vector).all()):
                raise InvalidInputError(
                    f"{file.name}, row {line_number}: expected a word and {width or 'its'} numbers, separated "
                    "by spaces. Set glove under [context] to the extracted .txt file."
                )
            word_vectors[word.decode(errors="replace")] = vector
    if not width:
        raise InvalidInputError(f"{file.name} has no word vectors. Check glove under [context].")
    return compute_mean_vectors(texts, word_vectors, width)


@functools.cache
def _load_sentence_encoder(model_name: str) -> tuple[Any, Any]:
    from tokenizers import Tokenizer, Truncation

    try:
        session = create_onnx_session(resolve_model_file(model_name, "onnx/model.onnx", "model.onnx"))
        tokenizer_path = resolve_model_file(model_name, "tokenizer.json")
    except ModelUnavailableError as error:
        message = f"{error} Or set glove, or embed_text = false, under [context]."
        raise ModelUnavailableError(message) from error
    if tokenizer_path.suffix != ".json":
        raise ModelUnavailableError(
            f"text_model is the file {model_name}. Set it to a directory that also contains tokenizer.json."
        )
    tokenizer = Tokenizer.from_file(str(tokenizer_path))
    tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=MAX_TOKENS)
    return tokenizer.compile(), session


def _embed_sentences(model_name: str, texts: Sequence[str]) -> Vectors:
    """Return mean-pooled unit vectors. Texts are batched by token count, so no padding is needed."""
    tokenizer, session = _load_sentence_encoder(model_name)
    token_ids, indices_by_length = [tokenizer.encode(text).ids for text in texts], defaultdict(list)
    for index, ids in enumerate(token_ids):
        indices_by_length[len(ids)].append(index)
    vectors: dict[int, Vectors] = {}
    for length, indices in indices_by_length.items():
        for start in range(0, len(indices), TOKENS_PER_BATCH // length):
            batch = indices[start : start + TOKENS_PER_BATCH // length]
            ids = np.array([token_ids[index] for index in batch], np.int64)
            mask, type_ids = np.ones_like(ids), np.zeros_like(ids)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": type_ids}
            outputs = session.run(None, {node.name: inputs[node.name] for node in session.get_inputs()})
            pooled = outputs[0].mean(axis=1)
            vectors |= dict(zip(batch, pooled / np.linalg.norm(pooled, axis=1, keepdims=True), strict=True))
    return np.array([vectors[index] * bool(text) for index, text in enumerate(texts)], np.float32)
