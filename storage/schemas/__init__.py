"""The schema of each kind of input, by name."""

from bidwright.storage.schemas.auctions import AUCTIONS
from bidwright.storage.schemas.conversions import CONVERSIONS
from bidwright.storage.schemas.creatives import CREATIVES
from bidwright.storage.schemas.goals import GOALS
from bidwright.storage.schemas.impressions import IMPRESSIONS
from bidwright.storage.schemas.results import RESULTS

INPUT_SCHEMAS = {schema.name: schema for schema in (AUCTIONS, CONVERSIONS, GOALS, RESULTS, CREATIVES, IMPRESSIONS)}
