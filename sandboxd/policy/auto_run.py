"""Auto-run files: those that git, a shell, an editor or an MCP host runs without being asked.

This knows them by name. What depends on a file's content or place is in `supervisor/guard.py`.
Names are compared in lower case, since some file systems ignore case.
"""

from sandboxd.base.pathnames import is_within

# Each may lie in any directory, and covers all that is beneath it.
AUTO_RUN = {
    "version control": """
        .gitconfig .config/git .githooks .git-hooks .husky .huskyrc .huskyrc.json .huskyrc.js
        .pre-commit-config.yaml .pre-commit-config.yml prek.toml .overcommit.yml .lefthook
        lefthook.yml lefthook.yaml lefthook.toml lefthook.json lefthook-local.yml .lefthook.yml
        .lefthook.yaml .lefthook-local.yml .hg/hgrc .sl/config .jj/repo/config.toml""",
    "shells": """
        .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .zshenv .zprofile
        .zshrc .zlogin .zlogout .config/fish .tmux.conf .ssh .envrc .direnv .autoenv.zsh
        mise.toml mise.local.toml .mise.toml .mise.local.toml .mise .config/mise .config/mise.toml
        .gdbinit .lldbinit""",
    "the desktop session": """
        .xprofile .xinitrc .xsessionrc .pam_environment .config/environment.d .config/autostart
        .config/systemd .local/share/systemd .local/bin .config/sandboxd .local/state/sandboxd""",
    "MCP hosts": """
        .mcp.json .claude .claude.json .cursor .codex .gemini .qwen .windsurf .kiro .roo .continue
        .amazonq .opencode opencode.json opencode.jsonc .github/hooks .config/Claude""",
    "editors": """
        .vscode .idea .zed .helix .devcontainer .devcontainer.json .config/Code .vimrc .lvimrc .exrc
        .nvimrc .nvim.lua .lazy.lua .config/nvim .emacs .emacs.d .dir-locals.el .dir-locals-2.el""",
}
PATHS = tuple(path for paths in AUTO_RUN.values() for path in paths.split())
SUFFIX = ".code-workspace"
# In whatever directory git keeps a repository: a bare one, a submodule's, a worktree's.
GIT_CONFIGS = ("config", "config.worktree")
GIT_FILES = (*GIT_CONFIGS, "commondir", "hooks")
# Nothing runs from an installed package's own editor settings, and builds must unpack them.
PACKAGE_DIRECTORIES = frozenset({"node_modules", "site-packages"})

_PATTERNS = {tuple(path.lower().split("/")) for path in PATHS}
_LEADING = {pattern[:length] for pattern in _PATTERNS for length in range(1, len(pattern))}
_LENGTHS = range(1, max(map(len, _PATTERNS)) + 1)
NAMES = frozenset(name for pattern in _PATTERNS for name in pattern)


def auto_run_prefix(path: str, grant: str = "/", home: str | None = None) -> str | None:
    """The auto-run file or directory that `path` is or lies in.

    One that is the `grant` itself, or holds it, was named by the user and does not count.
    """
    parts, folded = path.split("/"), tuple(path.lower().split("/"))
    in_home = home.count("/") + 2 if home and is_within(path, home) else 0
    for end in range(grant.rstrip("/").count("/") + 2, len(parts) + 1):
        outer, name = folded[end - 2 : end]
        # In a git directory, such a name is that of a branch or a submodule.
        in_git = outer == ".git" or (outer.endswith(".git") and name in ("refs", "logs"))
        if in_git or name in PACKAGE_DIRECTORIES:
            return None
        # Any program may read a dot-entry of the home directory, and ~/bin is on the PATH.
        is_setting = end == in_home and (name.startswith(".") or name == "bin")
        is_listed = name in NAMES and any(folded[end - n : end] in _PATTERNS for n in _LENGTHS)
        if is_setting or is_listed or name.endswith(SUFFIX):
            return "/".join(parts[:end])
    return None


def leads_to_auto_run(path: str) -> bool:
    """Whether a link or a directory put at `path` could supply an auto-run file, as .config can."""
    folded = tuple(path.lower().split("/"))
    return any(folded[-length:] in _LEADING for length in _LENGTHS)


def is_auto_run(path: str) -> bool:
    """By its name alone. `path` may be relative."""
    parts = path.split("/")
    in_git = parts[parts.index(".git") + 1 :] if ".git" in parts else []
    nested = in_git[:1] in (["modules"], ["worktrees"])
    by_git = any(part in GIT_FILES for part in (in_git if nested else in_git[:1]))
    return by_git or auto_run_prefix(f"/{path.lstrip('/')}") is not None
