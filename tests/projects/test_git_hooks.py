"""Git-lfs, husky and pre-commit do inside what they do outside, whichever side installs them."""

import pytest

from tests.support import need, toolbox

pytestmark = pytest.mark.slow

# For each: what installs its hooks, and then some work.
TOOLS = {
    "git-lfs": (
        "git lfs install --local; git lfs track '*.bin'",
        """seq 999 >a.bin; git add -A; git commit -qm b; git lfs ls-files; git show HEAD:a.bin
        git init -q --bare .git/r.git; git push -q "file://$PWD/.git/r.git" main >/dev/null 2>&1
        find .git/r.git/lfs/objects -type f
        git switch -q --detach HEAD~; git switch -q main; wc -c a.bin; git lfs fsck""",
    ),
    "husky": (
        "node_modules/.bin/husky init; echo 'echo the hook ran' >.husky/pre-commit",
        "npm run -s prepare; git add -A; git commit -qm hooks; git show --stat --format=",
    ),
    "pre-commit": (
        "pre-commit install",
        """git add -A; git commit -qm hooks; echo bad >f; git add f; git commit -qm f || cat f
        git add f; echo more >>README; git commit -qm f 2>&1 | grep -v INFO""",
    ),
}
FILES = {
    "package.json": "{}",
    ".gitignore": "node_modules\n",
    ".pre-commit-config.yaml": "repos:\n- repo: local\n  hooks:\n"
    "  - {id: a, name: a, entry: sed -i s/bad/good/, language: system, files: ^f$}\n",
}


@pytest.mark.parametrize("installed", ["inside", "outside"])
@pytest.mark.parametrize("name", TOOLS)
def test_the_same_output_and_status(committer, name, installed):
    need("git-lfs")
    kit = toolbox.installed("git-hooks") or pytest.skip("`make tools` installs husky")
    committer.put_on_path(kit / "venv/bin")
    committer.write(FILES, committer.project)
    committer.outside(f"cp -a {kit}/node_modules .; cp -a . ../before")
    install, work = (f"exec 2>&1; {script}; git status -s" for script in TOOLS[name])
    expected = committer.outside(install), committer.outside(work)
    status = committer.outside("git status -s; cd ..; rm -rf shop; mv before shop")
    assert (getattr(committer, installed)(install), committer.inside(work)) == expected
    assert committer.outside("git status -s") == status
