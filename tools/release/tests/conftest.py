import json
import os
import subprocess

import pytest

from hp_release.cli import main

# hp-top -> hp-middle -> hp-base, and hp-base-two apart, whose name begins like another's.
MEMBERS = {
    "packages/hp-base": ([], 'fast = ["numpy>=2"]', "import os\ndef f():\n    import numpy\n"),
    "packages/hp-base-two": (["pillow>=11"], "", "from PIL import Image\n"),
    "packages/hp-middle": (["hp-base~=0.1.0"], "", "import hp_base\nfrom . import x\n"),
    "apps/hp-top": (["hp-middle~=0.1.0"], 'fast = ["hp-base[fast]~=0.1.0"]', "import hp_middle.x\n"),
}


class Repository:
    def __init__(self, root, capsys):
        self.root, self._capsys = root, capsys

    def git(self, *words):
        return subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def read(self, path):
        return (self.root / path).read_text()

    def replace(self, path, old, new):
        assert old in self.read(path)
        self.write(path, self.read(path).replace(old, new))

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--message", "Change")

    def run(self, *words, status=0):
        found = main(words)
        said = self._capsys.readouterr()
        assert found == status, said
        return said.err if status == 2 else said.out


@pytest.fixture
def repo(tmp_path, monkeypatch, capsys):
    # Under a git hook, these would point at the real repository.
    for key in [key for key in os.environ if key.startswith("GIT_")]:
        monkeypatch.delenv(key)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.chdir(tmp_path)
    repo = Repository(tmp_path, capsys)
    repo.write("LICENSE", "A licence\n")
    for folder, (needs, extras, source) in MEMBERS.items():
        name = folder.partition("/")[2]
        repo.write(
            f"{folder}/pyproject.toml",
            f'[project]\nname = "{name}"\nversion = "0.1.0"\ndependencies = {json.dumps(needs)}\n'
            f"[project.optional-dependencies]\n{extras}\n"
            '[build-system]\nrequires = ["uv_build>=0.9,<1"]\nbuild-backend = "uv_build"\n',
        )
        repo.write(f"{folder}/src/{name.replace('-', '_')}/__init__.py", source)
        repo.write(f"{folder}/LICENSE", "A licence\n")
        repo.write(f"{folder}/CHANGELOG.md", "# Changes\n\n## 0.1.0\n\n- First.\n")
    repo.git("init", "--initial-branch", "main")
    repo.git("config", "user.name", "Test")
    repo.git("config", "user.email", "test@example.invalid")
    repo.commit()
    return repo
