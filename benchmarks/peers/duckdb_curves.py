"""The peer for the curves stage: the same threshold method as one DuckDB query per day.

It applies no cap on bids, stops at a take rate of 4, and neither stores nor averages its results.
Usage: duckdb_curves.py LOG.parquet... It prints the total query time in seconds.
"""

import sys
import time

import duckdb

SLOTS, RESERVE = (1.0, 0.7, 0.5), 0.02


def build_query() -> str:
    """Return the SQL that sums each ad's curve increments by grid point. Its parameter is the log's path."""
    slots, shares = range(1, len(SLOTS) + 1), (*SLOTS, 0.0)
    prices = ", ".join(
        f"greatest({RESERVE} * pctr, case when score < best[{k}] then best[{k}] else best[{k + 1}] end) as p{k}"
        for k in slots
    )

    def build_case(template: str) -> str:
        """Expand `template` for each slot k with click share g, and the next slot n with click share h."""
        branches = (template.format(k=k, g=shares[k - 1], n=min(k + 1, len(SLOTS)), h=shares[k]) for k in slots)
        return (
            "case k " + " ".join(f"when {k} then {branch}" for k, branch in zip(slots, branches, strict=True)) + " end"
        )

    return f"""
        with log as (
            select auction_id, ad_id, pctr, pcvr, pctr * pcvr * item_price as value,
                   case when bid < {RESERVE} then 0 else pctr * bid end as score
            from read_parquet(?)),
        priced as (
            select ad_id, pctr, pcvr, value, {prices} from log
            join (select auction_id, max(score, {len(SLOTS) + 1}) as best from log group by 1) using (auction_id)),
        crossing as (
            select ad_id, pctr, pcvr, value, k, ceil(32 * log2({build_case("p{k}")} / value))::int as point,
                   {build_case("{g} * p{k} - {h} * p{n}")} as cost, ({build_case("{g} - {h}")})::double as share
            from priced cross join range(1, {len(SLOTS) + 1}) as slots(k))
        select ad_id, point, count(*) filter (k = {len(SLOTS)}), sum(share * pctr), sum(share * pctr * pcvr),
               sum(cost), sum(share * value)
        from crossing where point <= 64 group by 1, 2"""


if __name__ == "__main__":
    with duckdb.connect() as connection:
        connection.execute("set enable_progress_bar = false")
        start = time.perf_counter()
        for path in sys.argv[1:]:
            connection.execute(build_query(), [path]).to_arrow_table()
        print(time.perf_counter() - start)
