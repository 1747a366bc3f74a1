"""Paths that a broad grant hides or keeps read-only. Granting one by name lifts that."""

from pathlib import PurePosixPath

from sandboxd.base.pathnames import is_within

# Hidden. Each lies in a home directory.
CREDENTIAL_STORES = (
    *(".ssh", ".gnupg", ".password-store", ".pki", ".Xauthority", ".secrets"),
    *(".local/share/keyrings", ".local/share/kwalletd", ".config/op", ".config/sops"),
    *(".aws", ".azure", ".config/gcloud", ".oci", ".kube", ".docker", ".config/containers"),
    *(".config/rclone", ".s3cfg", ".terraform.d", ".secret_store-token", ".pgpass", ".my.cnf"),
    *(".netrc", ".git-credentials", ".config/git/credentials", ".config/gh", ".config/glab-cli"),
    *(".npmrc", ".pypirc", ".cargo/credentials.toml", ".gem/credentials", ".m2/settings.xml"),
    *(".gradle/gradle.properties", ".cache/huggingface/token"),
    *(".mozilla", ".thunderbird", ".config/google-chrome", ".config/chromium"),
    *(".config/BraveSoftware", ".config/microsoft-edge"),
    *(".bash_history", ".zsh_history", ".python_history", ".psql_history"),
    # The MCP hosts' own files hold their tokens and those of their servers.
    *(".claude.json", ".claude/.credentials.json", ".config/Claude", ".codex", ".gemini"),
    *(".cursor/mcp.json", ".config/Code/User/mcp.json", ".config/Code/User/globalStorage"),
)
SYSTEM_CREDENTIALS = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/ssh", "/etc/ssl/private")
# Settings inside an installation that may hold tokens, and the empty settings shown instead.
RUNTIME_SETTINGS = {
    **dict.fromkeys((".condarc", "condarc", ".mambarc", "condarc.d", "etc/conda/activate.d"), b""),
    **dict.fromkeys(("pkgs/urls", "pkgs/urls.txt", "conda-meta/history"), b""),
    **dict.fromkeys(("pip.conf", "etc/pip.conf", "uv.toml", ".pypirc", ".netrc"), b""),
    **dict.fromkeys(("etc/npmrc", ".npmrc", "etc/yarnrc", "etc/gemrc", "etc/gitconfig"), b""),
    "conda-meta/state": b"{}",
}

# Read-only, because programs outside the sandbox run them. Each may lie in any directory.
AUTO_EXECUTED = (
    *(".git/hooks", ".git/config", ".gitconfig", ".config/git", ".githooks", ".husky"),
    *(".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases"),
    *(".zshenv", ".zprofile", ".zshrc", ".zlogin", ".zlogout", ".config/fish", ".envrc"),
    *(".xprofile", ".xinitrc", ".xsessionrc", ".pam_environment", ".config/environment.d"),
    *(".config/autostart", ".config/systemd", ".local/share/systemd", ".local/bin"),
    *(".config/sandboxd", ".local/state/sandboxd"),
    *(".mcp.json", ".claude", ".cursor", ".codex", ".gemini", ".config/Claude"),
    *(".vscode", ".idea", ".config/Code", ".vimrc", ".config/nvim", ".emacs", ".emacs.d"),
)
# The same, in whatever directory git keeps a repository: a bare one, a submodule's, a worktree's.
GIT_EXECUTES = ("hooks", "config", "config.worktree", "commondir")


def credential_stores(home: str) -> list[str]:
    return [*(f"{home.rstrip('/')}/{name}" for name in CREDENTIAL_STORES), *SYSTEM_CREDENTIALS]


def credential_store(path: str, home: str) -> str | None:
    """The store that `path` is or lies in."""
    return next((store for store in credential_stores(home) if is_within(path, store)), None)


def private_entry(path: str, home: str) -> str | None:
    """The dot-entry or `snap` of the home directory that `path` is or lies in."""
    prefix = home.rstrip("/") + "/"
    name = path.removeprefix(prefix).partition("/")[0]
    is_private = path.startswith(prefix) and (name.startswith(".") or name == "snap")
    return prefix + name if is_private else None


def is_auto_executed(path: str) -> bool:
    """Whether programs outside the sandbox run such a file, going by its path alone."""
    parts = PurePosixPath(path).parts
    in_git = parts[parts.index(".git") + 1 :] if ".git" in parts else ()
    if in_git[:1] in (("modules",), ("worktrees",)):
        return any(part in GIT_EXECUTES for part in in_git)
    named = any(f"/{name}/" in f"/{path}/" for name in AUTO_EXECUTED)
    return named or (bool(in_git) and in_git[0] in GIT_EXECUTES)


def leads_to_executed(name: str) -> bool:
    """Whether a symlink or file of this name could redirect one of the AUTO_EXECUTED paths."""
    return any(name in entry.split("/")[:-1] for entry in AUTO_EXECUTED if name.startswith("."))
