"""The page of warnings has every warning, and each of its fixes ends the warning on a job that gives it."""

import ast
import re
import warnings
from pathlib import Path

import pytest
import torch

from lightning_geom import GeometryWarning
from lightning_geom.findings.finding import RULES
from tests.warning_faults import FAULTS, NOT_PROVOKED

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/warnings.md").read_text(encoding="utf-8")
ENTRIES = re.findall(r"((?:^### .*\n\n)+)(?:^[^#`\n].*\n|^`[^`].*\n|\n)*```python\n((?s:.*?))```", PAGE, re.MULTILINE)
HEADINGS = re.findall(r"^### (.*)", PAGE, re.MULTILINE)
# These pass on a text that another call gives, or that `errors.unknown` builds.
PASSING_ON = ("faults.py", "complaint", "action")


def fragments(heading):
    return [part.strip(" :") for part in heading.replace("failed:", "…").split("…") if len(part.strip(" :")) > 6]


def words_of(node, module, depth=3):
    """The strings in an expression, and in whatever its names are assigned."""
    strings = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    for name in {part.id for part in ast.walk(node) if isinstance(part, ast.Name)} if depth else ():
        assigned = [
            each for each in ast.walk(module) if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == name
        ]
        for latest in sorted((each for each in assigned if each.lineno < node.lineno), key=lambda each: each.lineno)[
            -1:
        ]:
            strings.append(words_of(latest.value, module, depth - 1))
    return " ".join(strings)


def warning_sites():
    for file in (ROOT / "lightning_geom").rglob("*.py"):
        module = ast.parse(file.read_text(encoding="utf-8"))
        for call in (node for node in ast.walk(module) if isinstance(node, ast.Call) and node.args):
            name = ast.unparse(call.func)
            if re.search(r"^Note$|faults.report$|tolerating$|(faults.|self._)on_all_ranks$|^left_out.append$", name):
                text = call.args[-1 if "on_all_ranks" in name else 0]
                if file.name not in PASSING_ON and ast.unparse(text) not in PASSING_ON:
                    yield f"{file.name}:{call.lineno}", words_of(text, module)


def test_every_warning_has_its_text_on_the_page():
    sites, known = dict(warning_sites()), [fragments(heading) for heading in HEADINGS]
    missing = {
        site: words for site, words in sites.items() if not any(all(p in words for p in parts) for parts in known)
    }
    assert len(sites) > 60 and all(known) and missing == {}


def heading_and_block(words):
    (heading,) = [heading for heading in HEADINGS if words in heading]
    (block,) = [block for headings, block in ENTRIES if f"### {heading}\n" in headings]
    return heading, block


def outcome(make_job, block):
    """Whether a new job got its numbers, and the texts of its warnings."""
    torch.manual_seed(0)
    job = make_job()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GeometryWarning)
        has_measured = job.run(block)
    return has_measured, [str(each.message) for each in caught if each.category is GeometryWarning]


def test_every_entry_has_a_fix_and_a_fault():
    assert re.findall(r"### (.*)", "".join(headings for headings, _ in ENTRIES)) == HEADINGS
    covered = [heading_and_block(words)[0] for words in [*FAULTS, *NOT_PROVOKED]]
    assert [headings for headings, _ in ENTRIES if not any(f"### {each}\n" in headings for each in covered)] == []


@pytest.mark.slow
@pytest.mark.parametrize("words", FAULTS)
def test_a_fix_ends_its_warning(words, monkeypatch, tmp_path_factory):
    heading, block = heading_and_block(words)
    pattern = ".*".join(re.escape(part.strip()) for part in heading.split("…"))
    _, given = outcome(FAULTS[words], None)
    assert any(re.search(pattern, text) for text in given), given
    monkeypatch.chdir(tmp_path_factory.mktemp("fixed"))
    assert outcome(FAULTS[words], block) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("words", NOT_PROVOKED)
def test_a_fix_whose_fault_is_out_of_reach_runs(words):
    _, make_job = NOT_PROVOKED[words]
    assert outcome(make_job, heading_and_block(words)[1]) == (True, [])


def test_every_kind_of_finding_has_its_section_and_the_readme_counts_them():
    sections = re.findall(r"^### `(\w+)`", (ROOT / "docs/findings.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(sections) == sorted(RULES) and f"The {len(RULES)} mistakes" in (ROOT / "README.md").read_text()
