"""Classification of context columns by role or reason for exclusion, and helpers for their dictionaries."""

import re
from collections.abc import Collection, Iterable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.context.parameters import ContextSettings

Role = Literal["categorical", "text", "url", "number"]

# These reasons are stored in manifests and in the `context_columns` table.
IDENTIFYING = "identifies a person or device"
AFTER_CLICK = "known only after the click"
IGNORED = "ignored in the settings"
UNINFORMATIVE = "the same in every row, or different in every row"

NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]\d{1,2})?$"
URL_PATTERN = r"(?i)^(https?://|www\.)\S+$"
MIN_DISTINCT_TEXTS = 8
MAX_NON_PERSONAL_IDS = 500

_OWNERS = "user|device|visitor|customer|member|session|person|profile|browser_?user|advertising|android|household"
_PERSONAL_NAME = re.compile(
    rf"(^|_)(({_OWNERS}|subscriber|buyer|shopper|anonymous|anon|pseudo|login|install|ga_?client)_?(id|key|hash|token)s?"
    r"|ip|ip_?(addr|address|v4|v6|hash)|(device|user|client|remote)_?(ip|addr)|cookies?(id)?|e_?mail(address)?$"
    r"|e_?mail_?(address|hash|sha\d*|md5)|phone$|(phone|mobile)_?(number|no|hash)|telephone|msisdn|imei|imsi|ssn"
    r"|idfa|idfv|ifa|gaid|aaid|maid|udid|uid\d?|mac$|mac_?address|fingerprint|user_?agent|ua$|[gd]clid|fbclid|msclkid"
    r"|(first|last|full|user|sur|customer)_?name|street|(home|postal|billing|shipping)_?address"
    r"|birth_?(date|day)|date_of_birth|dob|lat|lon|lng|latitude|longitude)(_|$)"
    rf"|^({_OWNERS.replace('device|', '')}|uuid|guid|address)$"
)
_PERSONAL_VALUE = (
    r"(?i)^([^@\s/]+@[^@\s]+\.[a-z]{2,}|((25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(25[0-5]|2[0-4]\d|1?\d?\d)"
    r"|([0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4})$"
)
# Up to MAX_NON_PERSONAL_IDS distinct values, these identify advertisers or browser types, not people.
_AMBIGUOUS_ID_NAME = re.compile(r"(^|_)(client|browser|account|contact)_?id$")
_UUID = r"(?i)^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_NON_PERSONAL_NAME = re.compile(r"version|placement|site|app|publisher|campaign|creative|banner|item|product|(^|_)ad_")
_OUTCOME_NAME = re.compile(
    r"(^|_)(clicks?|clicked|ctr|cvr|conv|conversions?|converted|interactions?|engagements?|revenue|cost|spend|spent"
    r"|cpc|cpa|roas|purchases?|purchased|dwell|bounced?|attributed|time_on_(site|page)|order_(id|value))(_|$)"
    r"|^(sales?|orders?|installs?|leads?|gmv|paid|label|reward)$"
)
_BLANK_VALUE = r"(?i)^(0*[.,]?0*|-1|false|f|no|n|none|null|nan|n/?a|-+)$"
_PRE_CLICK_NAME = re.compile(r"(^|_)(url|predicted|expected|historical|prior|past|max|target|bid|type|model)(_|$)")


def to_snake_case(name: str) -> str:
    """Return a column name in snake case, so that `deviceId` and `Device ID` are equal."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").casefold()


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the first of `columns` that equals `name`, ignoring case and separators."""
    key = to_snake_case(name).replace("_", "")
    return next((column for column in columns if to_snake_case(column).replace("_", "") == key), None)


def search_columns(columns: Collection[str], *patterns: str) -> str | None:
    """Return the first of `columns` whose snake-case name matches a pattern, trying `patterns` in order."""
    matches = (name for pattern in patterns for name in columns if re.search(pattern, to_snake_case(name)))
    return next(matches, None)


def get_configured_roles(settings: ContextSettings) -> dict[str, Role]:
    """Return the role of each column that `settings` lists under a type."""
    names_by_role: dict[Role, tuple[str, ...]] = {
        "categorical": settings.categorical,
        "text": settings.text,
        "url": settings.urls,
        "number": settings.numbers,
    }
    return {name: role for role, names in names_by_role.items() for name in names}


def find_configured_role(column: str, settings: ContextSettings) -> Role | None:
    """Return the role that `settings` assigns to `column`, if any."""
    roles = get_configured_roles(settings)
    return roles.get(find_column(column, roles) or "")


def find_withholding_reason(column: str, values: pa.Array, settings: ContextSettings) -> str | None:
    """Return why a column with the distinct `values` must not be stored, or None if it may be."""
    if find_column(column, settings.ignore):
        return IGNORED
    if find_configured_role(column, settings):
        return None
    name = to_snake_case(column)
    is_personal = "version" not in name and compute_match_share(values, _PERSONAL_VALUE) > 0.5
    if len(values) > MAX_NON_PERSONAL_IDS and not _NON_PERSONAL_NAME.search(name):
        is_personal |= bool(_AMBIGUOUS_ID_NAME.search(name)) or compute_match_share(values, _UUID) > 0.5
    return IDENTIFYING if is_personal or _PERSONAL_NAME.search(name) else None


def is_outcome(column: str, counts: pa.Table) -> bool:
    """Return whether a column leaks the label: by name, by predicting every click, or by being set only on clicks.

    `counts` has each `value` with its `rows`, `clicked_rows`, `impressions` and `clicks`.
    """
    name = to_snake_case(column)
    if _OUTCOME_NAME.search(name) and not _PRE_CLICK_NAME.search(name):
        return True
    clicks, impressions = counts["clicks"].to_numpy(), counts["impressions"].to_numpy()
    is_always_clicked = (clicks == impressions) & (clicks >= 10)
    if (
        not is_always_clicked.all()
        and clicks[is_always_clicked].sum() > 0.99 * clicks.sum()
        and clicks.sum() < 0.5 * impressions.sum()
    ):
        return True
    is_blank = pc.match_substring_regex(counts["value"], _BLANK_VALUE)
    is_blank = is_blank.fill_null(True).to_numpy(zero_copy_only=False)
    row_counts, clicked_counts = counts["rows"].to_numpy(), counts["clicked_rows"].to_numpy()
    value_implies_click = clicked_counts[~is_blank].sum() >= max(10, 0.98 * row_counts[~is_blank].sum())
    return bool(value_implies_click and clicked_counts[is_blank].sum() < 0.5 * row_counts[is_blank].sum())


def infer_role(values: pa.Array) -> Role:
    """Infer a column's role from its distinct values. Integers are categorical, since most are ids."""
    if compute_match_share(values, URL_PATTERN) > 0.8:
        return "url"
    if (
        len(values) > 20
        and compute_match_share(values, NUMBER_PATTERN) > 0.95
        and compute_match_share(values, r"\.\d*[1-9]") > 0.2
    ):
        return "number"
    if len(values) >= MIN_DISTINCT_TEXTS and compute_match_share(values, r"\pL\pL\S* +(\S+ +)*\pL\pL") >= 0.3:
        return "text"
    return "categorical"


def is_id(column: str) -> bool:
    """Return whether the column's name ends in `id` or `ids` as a separate word."""
    return to_snake_case(column).endswith(("_id", "_ids"))


def sample_values(values: pa.Array, max_count: int) -> pa.Array:
    """Return at most `max_count` evenly spaced `values`."""
    return values.take(np.arange(0, len(values), len(values) // max_count + 1))


def compute_match_share(values: pa.Array, pattern: str) -> float:
    """Return the fraction of a sample of `values` that matches the regular expression `pattern`."""
    return pc.mean(pc.match_substring_regex(sample_values(values, 2000), pattern)).as_py() or 0.0


def get_context_columns(table: pa.Table) -> dict[str, pa.DictionaryArray]:
    """Return the context columns of `table`, which are its dictionary-encoded ones."""
    names = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    return {name: table[name].combine_chunks() for name in names}


def replace_dictionary(column: pa.DictionaryArray, values: pa.Array) -> pa.DictionaryArray:
    """Replace each dictionary entry of `column` with that of `values`, which may repeat or be null."""
    encoded = values.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices.take(column.indices), encoded.dictionary)


def trim_dictionary(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return `column` without the unused entries of its dictionary."""
    used_entries = column.indices.dictionary_encode()
    dictionary = column.dictionary.take(used_entries.dictionary)
    return pa.DictionaryArray.from_arrays(used_entries.indices, dictionary)


def strip_url_queries(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Remove the query and fragment of each URL in `column`, since they often carry a visitor id."""
    urls = pc.replace_substring_regex(column.dictionary, r"(?i)^((?:https?://|www\.)[^?#\s]*)[?#].*", r"\1")
    return column if urls.equals(column.dictionary) else replace_dictionary(column, urls)
