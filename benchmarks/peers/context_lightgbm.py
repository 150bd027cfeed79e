"""The pandas and LightGBM peer. Usage: match-loss DIRECTORY TARGET_LOSS, or grid-search FILE. Prints JSON."""

import json
import sys
import time
from itertools import product
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

COMMON_PARAMETERS = {"objective": "binary", "verbose": -1, "seed": 0}
# The lowest log loss of five configurations tested on two million rows of this benchmark's data.
TUNED_PARAMETERS = COMMON_PARAMETERS | {
    "learning_rate": 0.3,
    "num_leaves": 15,
    "feature_fraction": 0.5,
    "min_data_in_leaf": 200,
}
TUNED_PARAMETERS |= {"cat_smooth": 300, "cat_l2": 1000, "max_cat_threshold": 64}
MAX_ROUNDS, TIMEOUT_SECONDS = 400, 110


def load_logs(paths: list[Path]) -> tuple[pd.DataFrame, pd.Series]:
    """Return the logs with hour and weekday columns, and their labels."""
    frame = pd.read_parquet(paths)
    timestamps = frame.pop("timestamp").dt
    return frame.assign(hour=timestamps.hour, weekday=timestamps.day_of_week), frame["clicked"]


def measure_time_to_loss(directory: Path, target_loss: float) -> dict[str, float]:
    """Time training up to the first round that reaches `target_loss` on the next day, or else the best round.

    Training stops after TIMEOUT_SECONDS, in which case Bidwright's speedup is understated.
    """
    start = time.perf_counter()
    frame, clicked = load_logs(sorted((directory / "logs").iterdir()))
    elapsed_seconds = []

    def record_time(state: lgb.callback.CallbackEnv) -> None:
        elapsed_seconds.append(time.perf_counter() - start)
        if elapsed_seconds[-1] > TIMEOUT_SECONDS:
            raise lgb.EarlyStopException(state.iteration, [])

    model = lgb.train(
        TUNED_PARAMETERS, lgb.Dataset(frame.drop(columns="clicked"), clicked), MAX_ROUNDS, callbacks=[record_time]
    )
    frame, clicked = load_logs([directory / "next.parquet"])
    frame, logits, losses = frame.drop(columns="clicked"), 0.0, {}
    for start_round in range(0, len(elapsed_seconds), 5):
        logits += model.predict(frame, start_iteration=start_round, num_iteration=5, raw_score=True)
        end_round = min(start_round + 5, len(elapsed_seconds))
        losses[end_round] = float(np.mean(np.logaddexp(0, logits) - clicked * logits))
    round_count = next((count for count, loss in losses.items() if loss <= target_loss), min(losses, key=losses.get))
    start = time.perf_counter()
    model.predict(load_logs([directory / "next.parquet"])[0].drop(columns="clicked"), num_iteration=round_count)
    return {
        "fit": elapsed_seconds[round_count - 1],
        "score": time.perf_counter() - start,
        "loss": losses[round_count],
        "rounds": round_count,
    }


def search_grid(path: Path) -> dict[str, float]:
    """Run a grid search with early stopping on the validation rows, and return the best model's test metrics."""
    frame = pd.read_parquet(path)
    clicked, period = frame.pop("#clicks"), frame.pop("#period")
    frame.columns = [name.replace("@", "at_") for name in frame.columns]
    training, validation = ((frame[period == index], clicked[period == index]) for index in (0, 1))
    models = []
    for leaf_count, smoothing, fraction, min_group_size in product((4, 8, 31), (10, 50), (0.3, 0.8), (20, 100)):
        parameters = {
            "num_leaves": leaf_count,
            "cat_smooth": smoothing,
            "feature_fraction": fraction,
            "min_data_per_group": min_group_size,
        }
        data, stop = lgb.Dataset(*training), lgb.early_stopping(30, verbose=False)
        validation_sets = [lgb.Dataset(*validation, reference=data)]
        models.append(
            lgb.train(
                COMMON_PARAMETERS | parameters | {"learning_rate": 0.04, "num_threads": 1},
                data,
                1000,
                validation_sets,
                callbacks=[stop],
            )
        )
    best = min(models, key=lambda model: model.best_score["valid_0"]["binary_logloss"])
    labels, rates = clicked[period == 2], best.predict(frame[period == 2])
    return {"loss": log_loss(labels, rates), "auc": roc_auc_score(labels, rates)}


if __name__ == "__main__":
    command, path, *arguments = sys.argv[1:]
    run_command = {"match-loss": measure_time_to_loss, "grid-search": search_grid}[command]
    print(json.dumps(run_command(Path(path), *map(float, arguments))))
