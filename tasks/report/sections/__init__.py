"""Each stage's section, in the order of the page. The report and the Prefect artifacts both show these."""

from collections.abc import Callable

from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.report.blocks import Section
from bidwright.tasks.report.sections.bids import build_bids_section
from bidwright.tasks.report.sections.context import build_context_section
from bidwright.tasks.report.sections.creatives import build_creatives_section
from bidwright.tasks.report.sections.evaluation import build_evaluation_section
from bidwright.tasks.report.sections.gate import build_gate_section
from bidwright.tasks.report.sections.results import build_results_section
from bidwright.tasks.report.sections.study import build_study_section

SECTION_BUILDERS: dict[str, Callable[[StageContext, Manifest], Section]] = {
    "bids": build_bids_section,
    "gate": build_gate_section,
    "evaluation": build_evaluation_section,
    "results": build_results_section,
    "creatives": build_creatives_section,
    "context": build_context_section,
    "study": build_study_section,
}
