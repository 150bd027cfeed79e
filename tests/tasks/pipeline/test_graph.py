from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.pipeline.graph import GRAPH, Step, build_step_graph, list_steps, select_stages
from tests.support.projects import AUCTION_TOML, MONDAY, create_project, write_logs
from tests.support.stores import get_day


def build_graph(project, days, only):
    steps = list_steps(days, select_stages(only, include_handover=True))
    return build_step_graph(StageContext(project.settings, project.store, days[-1]), steps)


def test_select_stages_adds_required_stages():
    assert select_stages(["handover"], include_handover=True) == ["curves", "bids", "gate", "handover"]
    night = select_stages([], include_handover=True)
    assert not {"study", "day_curves"} & set(night)
    assert night.index("handover") == night.index("gate") + 1
    assert "handover" not in select_stages([], include_handover=False)


def test_graph_keys_are_stage_names():
    assert all(node.stage.name == name for name, node in GRAPH.items() if node.stage)


def test_steps_are_in_topological_order(tmp_path):
    graph = build_graph(create_project(tmp_path), [get_day(offset) for offset in range(3)], [])
    steps = list(graph)
    for index, (required, optional) in enumerate(graph.values()):
        assert {*required, *optional} <= set(steps[:index])
    assert [step.day for step in steps if step.stage == "handover"] == [get_day(2)]
    assert Step(get_day(1), "gate") in graph[Step(get_day(2), "evaluation")].optional


def test_curves_read_window_without_excluded_days(tmp_path):
    settings = f"{AUCTION_TOML}[bids]\nwindow_days = 3\nexclude_days = [{get_day(-1)}]\n"
    graph = build_graph(create_project(tmp_path, settings), [MONDAY], ["curves"])
    assert graph[Step(MONDAY, "curves")].optional == [Step(get_day(-2), "day_curves"), Step(MONDAY, "day_curves")]


def test_study_reads_curves_of_last_training_day(tmp_path):
    project = create_project(tmp_path, f"{AUCTION_TOML}[bids]\nwindow_days = 2\n")
    project.ingest("auctions", *write_logs(tmp_path / "logs", day_count=4))
    assert list(build_graph(project, [get_day(3)], ["study"])) == [
        Step(get_day(0), "day_curves"),
        Step(get_day(1), "day_curves"),
        Step(get_day(1), "curves"),
        Step(get_day(3), "study"),
    ]
