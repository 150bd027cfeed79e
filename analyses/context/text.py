"""Text normalization and mean word vectors, as in the reference study of contextual targeting."""

import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]

_STOP_WORDS = """
    a about above after again against all am an and any are as at be because been before being below between
    both but by can d did do does doing don down during each few for from further had has have having he her
    here hers herself him himself his how i if in into is it its itself just ll m me more most my myself no nor
    not now of off on once only or other our ours ourselves out over own re s same she should so some such t
    than that the their theirs them themselves then there these they this those through to too under until up
    ve very was we were what when where which while who whom why will with you your yours yourself yourselves
    http https www com org html htm php aspx
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())


def normalize_text(text: str) -> str:
    """Return the lower-case lemmas of a text or URL, without symbols, numbers or stop words."""
    text = unicodedata.normalize("NFKC", unquote(text)).lower()
    # Combining marks are kept, since many scripts write vowels with them.
    letters = re.sub(r"[^a-z]", lambda match: match[0] if unicodedata.category(match[0])[0] in "LM" else " ", text)
    return " ".join(_get_lemma(word) for word in letters.split() if word not in STOP_WORDS)


@functools.lru_cache(1 << 16)
def _get_lemma(word: str) -> str:
    import simplemma

    return simplemma.lemmatize(word, lang="en").lower()


def compute_mean_vectors(texts: Sequence[str], word_vectors: Mapping[str, Vectors], width: int) -> Vectors:
    """Return each normalized text's mean word vector, shape (text_count, width). Unknown words are zeros."""
    vectors = np.zeros((len(texts), width), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        for word in (words := text.split()):
            if word in word_vectors:
                vector += word_vectors[word] / len(words)
    return vectors
