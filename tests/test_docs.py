import re
from functools import cache

import pytest

from pyllama.models import all_architectures
from tests.support import model_table
from tests.support.commands import ROOT

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
FOLDERS = ("pyllama", "tools", "benchmarks", "examples", "tests")
# Files that the reader makes or the cache holds, and names from other projects.
ELSEWHERE = {
    *("pyllama/models/helium.py", "pyllama_helium.py", "vocab/", "digests/", "records/"),
    *("convert_hf_to_gguf.py", "convert_lora_to_gguf.py", "llama_chat_format", "VK_EXT_memory_budget", "MPI_Finalize"),
    *("dynamic_complete", "shell_tool", "router_logit_softcapping"),
    *("between_tools", "no_repeat_ngram_size", "num_beams", "Gemma4Unified", "qk_ln", "classifier_free_guidance"),
    *("clip.vision.image_min_pixels", "image_max_pixels", "deepstack_mapping", "ffn_norm_ada", "realtime_delay_tokens"),
}


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{n}" if (n := slugs[:at].count(slug)) else slug for at, slug in enumerate(slugs)}


def relative_links(page):
    targets = re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} - set(relative_links(README)) == set()


def code_spans(page):
    """Those that name something here: not what a section lists as absent."""
    text = re.sub(r"(?ms)^## (What is absent|Left out)$.*?(?=^## |\Z)", "", prose(page))
    return set(re.findall(r"`([^`\n]+)`", text))


@cache
def paths():
    found = (path for folder in FOLDERS for path in (ROOT / folder, *(ROOT / folder).rglob("*")))
    return [path for path in (*ROOT.glob("*.py"), *found) if "__pycache__" not in path.parts]


@cache
def source_words():
    sources = [path for path in paths() if path.suffix in (".py", ".js")]
    text = " ".join(path.read_text(encoding="utf-8") for path in sources if path.name != "test_docs.py")
    return {*re.findall(r"\w+", text), *(path.stem for path in paths())}


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_every_path_exists(page):
    """A path may leave out its leading folders."""
    named = {span for span in code_spans(page) if re.fullmatch(r"\w[\w/]*(\.py|/)", span)} - ELSEWHERE
    ends = [path.as_posix() + "/" * path.is_dir() for path in paths()]
    assert {name for name in named if not any(end.endswith(f"/{name}") for end in ends)} == set()


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_every_name_is_in_the_source(page):
    """Names in snake_case or CamelCase, alone or between dots."""
    spans = (re.fullmatch(r"([\w.]+)(\(.*\))?", span) for span in code_spans(page) - ELSEWHERE)
    names = {name for span in spans if span for name in span[1].split(".") if re.search("[a-z]_|[A-Z][a-z]", name)}
    composed = {name for kind in all_architectures() for name in kind.hf_classes}
    assert names - source_words() - composed == set()


def test_every_page_that_the_source_names_exists():
    text = " ".join(path.read_text(encoding="utf-8") for path in paths() if path.suffix == ".py")
    named = set(re.findall(r"docs/([\w-]+\.md)", text))
    assert named
    assert named <= {page.name for page in MANUAL}


def test_every_generated_table_stands_once_and_has_a_script():
    sections = [(page.name, name) for page in MANUAL for name in re.findall(r"<!-- (?!end)(\S+) -->", prose(page))]
    writers = [*(ROOT / "benchmarks").glob("*.py"), ROOT / "tests" / "support" / "model_table.py"]
    scripts = [path.read_text(encoding="utf-8") for path in writers]
    assert 0 < len(sections) == len(set(sections))
    assert [one for one in sections if not any(all(f'"{part}"' in text for part in one) for text in scripts)] == []


def test_the_table_of_architectures_and_their_count_are_current():
    """`python -m tests.support.model_table` renews the table."""
    assert model_table.table() in (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    assert f"[{len(all_architectures())} architectures]" in README.read_text(encoding="utf-8")
