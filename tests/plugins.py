"""The entry points by which servers find anyattn."""

import re
from pathlib import Path


def listed(group, site):
    """Lists the group's entry point in this folder, as a wheel would. Returns the folder."""
    project = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    line = re.search(rf'\[project.entry-points."{group}"\]\n(.*)', project)[1]
    folder = site / "listed-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: listed\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[{group}]\n" + line.replace('"', ""))
    return site
