import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import csv

from bidwright.analyses.context import metrics
from bidwright.analyses.context.model_selection import CandidateResult, choose_model
from bidwright.storage.errors import BidwrightError
from bidwright.tasks.context.embedding import EmbeddingTable, TextEncoder
from bidwright.tasks.demo.impressions import write_impressions
from tests.support.impressions import (
    FRIDAY,
    SUPERVISED_SETTINGS,
    predict_rates,
    read_context_metadata,
    read_models,
    simulate_impressions,
    train_project,
)
from tests.support.projects import PUBLIC_DATA, create_project, needs_public_data

HIGH_CTR_WORDS = ["dog", "cat", "horse", "rabbit", "sheep", "puppy", "goat"]
LOW_CTR_WORDS = ["tax", "loan", "debt", "pension", "invoice", "bank", "mortgage"]
GLOVE = "".join(
    f"{word} {sign} 0.{index}\n"
    for sign, words in ((1, HIGH_CTR_WORDS), (-1, LOW_CTR_WORDS))
    for index, word in enumerate(words)
)


def make_text_log(pattern):
    """Return a log whose pages use every word but the last of each list, which is held out for scoring."""
    rng = np.random.default_rng(0)
    word_indices = rng.integers(12, size=6000)
    pages = [pattern.format((HIGH_CTR_WORDS[:-1] + LOW_CTR_WORDS[:-1])[index]) for index in word_indices]
    return {"page": pages, "clicked": rng.random(6000) < np.where(word_indices < 6, 0.3, 0.05)}


@pytest.mark.parametrize("pattern", ["All about {}s", "https://example.org/{}s?visitor=1"])
def test_glove_model_generalizes_to_unseen_texts(tmp_path, pattern):
    (tmp_path / "glove.txt").write_text(GLOVE)
    project = train_project(tmp_path, make_text_log(pattern), SUPERVISED_SETTINGS + 'glove = "glove.txt"\n')
    pages = {"page": [*map(pattern.format, ("goat", "zzz", "mortgage")), None]}
    goat, unknown, mortgage, empty = predict_rates(project, tmp_path, pages)
    assert goat > 0.22 > max(unknown, empty) >= min(unknown, empty) > 0.1 > mortgage
    (tmp_path / "glove.txt").write_text(GLOVE.replace("-1", "-2"))
    with pytest.raises(BidwrightError, match="has changed since"):
        predict_rates(project, tmp_path, pages)


def test_sentence_encoder_model_generalizes_to_unseen_texts(tmp_path):
    project = train_project(tmp_path, make_text_log("All about {}s"))
    goat, mortgage = predict_rates(project, tmp_path, {"page": ["All about goats", "All about mortgages"]})
    assert goat > 1.5 * mortgage


@pytest.mark.parametrize(("gain", "expected_name"), [(0.100, "logistic"), (0.001, "logistic_without_text")])
def test_choose_model_prefers_significant_text_model(gain, expected_name):
    def make_result(name, gain):
        values = {"gain": gain, "validation_gain": gain, "validation_gain_error": 0.01}
        return CandidateResult(name, values, [], np.empty(0, bool), (1, 0), None, None)

    results = [make_result("constant", 0), make_result("logistic", gain), make_result("logistic_without_text", 0.101)]
    assert choose_model(results, has_rates=True).name == expected_name


def test_embedding_table_embeds_each_normalized_text_once():
    encoded_texts = []
    embeddings = EmbeddingTable.from_texts(
        pa.array(["Red cars", "the red car!", "bus"]), lambda texts: encoded_texts.extend(texts) or np.eye(len(texts))
    )
    assert encoded_texts == ["red car", "bus"]
    assert embeddings(pa.array(["bus", "other", "the red car!"])).tolist() == [[0, 1], [0, 0], [1, 0]]


def test_stage_loads_encoder_only_for_text_columns(tmp_path):
    settings = SUPERVISED_SETTINGS + 'text_model = "/no/such/model"\n'
    project = train_project(tmp_path / "categories", simulate_impressions(day_count=1), settings)
    assert read_context_metadata(project).encoder is None
    project = train_project(tmp_path / "off", make_text_log("All about {}s"), settings + "embed_text = false\n")
    assert read_context_metadata(project).chosen_model != "constant"
    with pytest.raises(BidwrightError, match=r"/no/such/model does not exist.*embed_text = false"):
        train_project(tmp_path, make_text_log("All about {}s"), settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [("dog 1 2\ncat 1\n", "row 2"), ("dog,1,2\n", "row 1"), ("", "no word vectors"), (None, "no GloVe")],
)
def test_text_encoder_rejects_invalid_glove_file(tmp_path, text, message):
    if text is not None:
        (tmp_path / "glove.txt").write_text(text)
    with pytest.raises(BidwrightError, match=message):
        TextEncoder(str(tmp_path / "glove.txt"), "")(["dog cat"])


def test_demo_impressions_have_text_and_signal(tmp_path):
    pattern = write_impressions(tmp_path, FRIDAY)["impressions"]
    project = create_project(tmp_path, f'[sources]\nimpressions = "{pattern}"\n')
    project.run(FRIDAY, ["context"])
    assert read_models(project)[read_context_metadata(project).chosen_model]["auc"] > 0.68
    columns = project.table("context_columns").select(["column", "type"]).to_pylist()
    assert {"column": "page_title", "type": "text"} in columns


@pytest.mark.slow
@needs_public_data
def test_embeddings_raise_auc_on_unseen_real_search_terms(tmp_path):
    report = csv.read_csv(PUBLIC_DATA / "impressions" / "search_terms.csv.gz")
    is_holdout = pc.index_in(report["Search term"], report["Search term"].unique()).to_numpy() % 4 == 0
    training, holdout = report.filter(~is_holdout), report.filter(is_holdout)
    impressions = holdout["Impr."].to_numpy()
    aucs = []
    for embed in ("true", "false"):
        settings = f'[context]\nembed_text = {embed}\n[columns.impressions]\nimpressions = "Impr."\n'
        predicted = predict_rates(train_project(tmp_path / embed, training, settings), tmp_path, holdout)
        aucs.append(
            metrics.estimate_auc(predicted, np.minimum(holdout["Clicks"].to_numpy(), impressions), impressions).value
        )
    assert aucs[0] > aucs[1] + 0.005, aucs
