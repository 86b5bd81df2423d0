"""The manual's code runs as written, its links hold, and its reference is whole."""

import html
import inspect
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import feedline as fl
from feedline import compat
from feedline._checks import registry
from feedline._checks.registry import CODES
from tests.contract import model
from tests.contract.checks import check_contract

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
GUIDES = [DOCS / "index.md", *sorted(DOCS.glob("start/*.md")), *sorted(DOCS.glob("how-to/*.md"))]
PAGES = [
    ROOT / "README.md",
    *sorted(page for page in DOCS.rglob("*.md") if page.parent.name != "results"),
]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SAMPLE_DATA = re.compile(r'^```python title="sample data"\n(.*?)^```', re.DOTALL | re.MULTILINE)
FRAMEWORK = re.compile(r"import (torch|keras|jax|tensorflow)|\.to_(torch|keras|jax|tf)\(")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def script_of(page, folder):
    """Also writes the page's sample data, apart from the script so that they share no names."""
    script = folder / "page.py"
    for block in SAMPLE_DATA.findall(page.read_text()):
        script.write_text(block)
        run_here(script)
    script.write_text("\n".join(PYTHON_BLOCK.findall(page.read_text())))
    return script


def run_here(script):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(script.parent)
        return runpy.run_path(str(script), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())], ids=name_of
)
def test_code(page, tmp_path):
    script = script_of(page, tmp_path)
    if FRAMEWORK.search(script.read_text()):  # Other tests have paid for the import already.
        if page.name == "findings.md":
            warnings.simplefilter("ignore", fl.FeedlineWarning)
        run_here(script)
        return
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "FeedlineWarning" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "guide", ["start/first-job", "how-to/series", "how-to/images", "how-to/text"]
)
def test_a_guide_that_is_stopped_and_run_again_ends_with_the_same_weights(
    guide, tmp_path, monkeypatch
):
    import torch

    blocks = PYTHON_BLOCK.findall((DOCS / "how-to/resume.md").read_text())
    (loop,) = [block for block in blocks if "def fit(" in block]
    resume = {"fl": fl}
    monkeypatch.chdir(tmp_path)
    exec(loop, resume)
    save, saves = torch.save, []

    def save_and_stop_once(*arguments):
        saves.append(save(*arguments))
        if len(saves) == 2:
            raise KeyboardInterrupt

    def weights(folder, seed):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        torch.manual_seed(seed)
        names = run_here(script_of(DOCS / f"{guide}.md", tmp_path / folder))
        model, loader = names["model"], names["loader"]
        optimizer = torch.optim.Adam(model.parameters())
        resume["fit"](model, names["loss"], optimizer, loader, epochs=loader.epoch + 2)
        return torch.nn.utils.parameters_to_vector(model.parameters())

    unbroken = weights("unbroken", seed=0)
    monkeypatch.setattr(torch, "save", save_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        weights("broken", seed=0)
    assert torch.equal(weights("broken", seed=1), unbroken)


def test_the_guides_are_short_and_open_with_code():
    assert sum(len(page.read_text().split()) for page in GUIDES) < 9000
    openings = {page: page.read_text().split("\n## ")[0] for page in GUIDES}
    assert [name_of(page) for page in GUIDES if not PYTHON_BLOCK.search(openings[page])] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_links_hold_on_a_git_host(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    # The site's changelog only includes this file, which a Git host would not do.
    readme = readme.replace("(CHANGELOG.md)", "(docs/reference/changelog.md)")
    assert [name_of(page) for page in PAGES[1:] if f"({name_of(page)})" not in readme] == []


def test_every_finding_has_a_meaning_and_an_example():
    page = (DOCS / "reference/findings.md").read_text()
    assert re.findall(r"(?m)^\| `([a-z-]+)` \|", page) == list(CODES)
    assert re.findall(r'(?m)^finds\("([a-z-]+)"', page) == list(CODES)


def test_every_environment_variable_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    listed = re.findall(r"`(FEEDLINE_\w+)`", (DOCS / "reference/limits.md").read_text())
    assert set(re.findall(r'"(FEEDLINE_\w+)"', source)) == set(listed)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A strict build, which also fails on a link to a missing page or heading."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return folder


def public_objects():
    for module in (fl, fl.image, compat):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path, value
            if inspect.isclass(value):
                members = {**dict.fromkeys(inspect.get_annotations(value)), **vars(value)}
                for member in (member for member in members if not member.startswith("_")):
                    yield f"{path}.{member}", members[member]


@pytest.mark.slow
def test_the_site_documents_every_public_name_and_fetches_nothing(site):
    for page in site.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)[^>]+="(?:https?:)?//', page.read_text())

    entries = {}
    for entry in re.split(r"<h\d ", (site / "reference/api.html").read_text())[1:]:
        entries[re.search(r'id="(.*?)"', entry + 'id=""')[1]] = entry
    faults = []
    for path, value in public_objects():
        entry = entries.get(path, "")
        if not re.search(r'class="doc doc-contents[^"]*">\s*<p>', entry):
            faults.append(f"{path} has no docstring in the reference")
        elif inspect.isfunction(value):
            text = re.sub(r"\s", "", html.unescape(re.sub(r"<.*?>", "", entry)))
            for name in inspect.signature(value).parameters.keys() - {"self"}:
                if not re.search(rf"[(,*]{name}[=,)]", text):
                    faults.append(f"{path} lacks {name} in its signature")
        if "<blockquote>" in entry:
            faults.append(f"{path} shows its example as a quotation")
    assert not faults, "\n".join(faults)


@pytest.mark.slow
def test_the_site_includes_the_changelog(site):
    assert 'id="changelog"' in (site / "reference/changelog.html").read_text()


def contributing_blocks():
    return PYTHON_BLOCK.findall((ROOT / "CONTRIBUTING.md").read_text())


def test_the_finding_in_the_contributing_guide_is_reported(monkeypatch):
    names = {}
    exec(contributing_blocks()[-1], names)
    monkeypatch.setattr(
        registry, "AFTER_READING", (*registry.AFTER_READING, names["check_markers"])
    )
    monkeypatch.setattr(registry, "CODES", (*registry.CODES, "marker"))
    with pytest.warns(fl.FeedlineWarning, match="-999 is in row 1 of"):
        fl.check(fl.from_arrays([[0.5, 2], [-999, 3]]).batch(2))


def test_the_operator_in_the_contributing_guide_keeps_the_contract(monkeypatch):
    operator, model_step, *_ = contributing_blocks()
    names, tests = {"__name__": "__main__"}, {}
    monkeypatch.setattr(model, "OPERATORS", [])
    exec(operator, names)
    exec(model_step, tests)
    monkeypatch.setattr(fl.Dataset, "reverse", names["reverse"], raising=False)
    start = model.Pipeline("range(7)", lambda: fl.range(7), lambda _: list(range(7)))
    pipeline = tests["reverse"](start, None)
    assert check_contract(pipeline.build) == pipeline.model(1) == [6, 5, 4, 3, 2, 1, 0]
