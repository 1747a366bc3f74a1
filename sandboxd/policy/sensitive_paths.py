"""Paths that a broad grant hides. Granting one by name lifts that."""

from sandboxd.base.pathnames import is_within

# Hidden. Each lies in a home directory.
CREDENTIAL_STORES = (
    *(".ssh", ".gnupg", ".password-store", ".pki", ".Xauthority", ".secrets"),
    *(".local/share/keyrings", ".local/share/kwalletd", ".config/op", ".config/sops"),
    *(".aws", ".azure", ".config/gcloud", ".oci", ".kube", ".docker", ".config/containers"),
    *(".config/rclone", ".s3cfg", ".terraform.d", ".vault-token", ".pgpass", ".my.cnf"),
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
SYSTEM_CREDENTIALS = (
    *("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/ssh", "/etc/ssl/private"),
    *("/run/secrets", "/var/run/secrets"),  # a container's secrets, and a pod's service account
)
# Settings inside an installation that may hold tokens, and the empty settings shown instead.
RUNTIME_SETTINGS = {
    **dict.fromkeys((".condarc", "condarc", ".mambarc", "condarc.d", "etc/conda/activate.d"), b""),
    **dict.fromkeys(("pkgs/urls", "pkgs/urls.txt", "conda-meta/history"), b""),
    **dict.fromkeys(("pip.conf", "etc/pip.conf", "uv.toml", ".pypirc", ".netrc"), b""),
    **dict.fromkeys(("etc/npmrc", ".npmrc", "etc/yarnrc", "etc/gemrc", "etc/gitconfig"), b""),
    "conda-meta/state": b"{}",
    "conf/settings.xml": b"<settings/>",
}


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
