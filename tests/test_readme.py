import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_examples_record_and_read(tmp_path):
    recording, reading = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert subprocess.check_output([sys.executable, "-c", recording], cwd=tmp_path, stderr=subprocess.STDOUT) == b""
    printed = subprocess.check_output([sys.executable, "-c", reading], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["(256, 4) 1.0"] * 3 + ["(232, 4) 1.0"]


@pytest.mark.slow
def test_the_commands_of_getting_started_print_what_it_shows(tmp_path):
    page = (ROOT / "docs/getting-started.md").read_text()
    for name, code in re.findall(r"Save this as `(.+?)`.*?```python\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    _install, *commands = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    (shown,) = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["sh", "-ec", "".join(commands)], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True
    )
    assert printed.endswith(shown)


def test_every_page_is_listed_and_every_link_leads_somewhere():
    pages = sorted((ROOT / "docs").glob("*.md"))
    assert [page.name for page in pages if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()] == []
    for page in [ROOT / "README.md", *pages]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
