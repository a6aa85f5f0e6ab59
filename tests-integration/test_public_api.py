from pathlib import Path

from hp_release import snapshot
from hp_release.workspace import Workspace


def test_no_public_name_command_or_key_is_removed_or_changed():
    broken = snapshot.compare(Workspace(Path(__file__).parents[1]))
    assert not broken, "\n".join([*broken, snapshot.ADVICE])
